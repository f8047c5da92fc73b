//! What each fuzz target does with an input.
