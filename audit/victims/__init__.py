"""The served models that judge a patch."""
