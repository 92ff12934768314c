"""Images in a prompt, for any model that puts their features in the place of placeholder tokens."""
