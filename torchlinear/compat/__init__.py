"""Drop-in replacements for pytorch-crf, python-crfsuite and sklearn-crfsuite."""
