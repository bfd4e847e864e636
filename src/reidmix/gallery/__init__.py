"""The gallery: indexing, search, people, exports, erasure and retention, on top of `storage`."""
