//! The vocabulary that Flyball's daemons and clients share.
