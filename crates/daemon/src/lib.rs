//! What the main function of every daemon shares.
