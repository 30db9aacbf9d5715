"""Copied into every folder of attention, so it imports only torch, the standard library and gemmsmith.runtime."""
