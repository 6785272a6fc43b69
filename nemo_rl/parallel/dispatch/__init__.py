"""A dispatcher takes each token to its experts, and brings their mixed outputs back."""
