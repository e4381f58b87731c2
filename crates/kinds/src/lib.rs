//! What sets each kind apart: its defaults, validation and table columns.
