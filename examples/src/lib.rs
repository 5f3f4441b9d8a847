//! Training programs on the dltop runtime, each wasteful and mended.
