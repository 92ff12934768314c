"""The kinds of trained drafter: draft models, MTP layers, EAGLE-3 heads and Gemma 4's assistants.

Each gives the engine a `DraftNetwork`, which `engine/spec_decode/` runs one token at a time.
"""
