"""Amplify, decompose and studies. They reach models and storage through sessions alone."""
