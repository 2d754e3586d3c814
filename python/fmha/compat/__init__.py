"""Other libraries' signatures and conventions over fmha's kernels, so that a server changes one import."""
