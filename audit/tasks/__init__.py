"""What a model is asked, and the rules that read its reply."""
