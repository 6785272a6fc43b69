"""Starting Ray and placing actors on devices. Private."""
