"""`nemo-rl audit` tries a config's rewards on replies that should not be paid, with no model.

`probes` writes the replies, `trials` scores them, `findings` judges the scores, `timing` times a
step's scoring, and `report` prints it all. `command` does those in order for each data source.
"""
