//! Runs each fuzz target on its seeds, which also keeps the targets compiled, linted and formatted.

#[path = "../../../fuzz/src/lib.rs"]
mod targets;

use std::{fs, path::Path};

macro_rules! replay {
    ($($target:ident)*) => {$(
        #[test]
        fn $target() {
            let seeds = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../fuzz/seeds").join(stringify!($target));
            for seed in fs::read_dir(seeds).unwrap() {
                targets::$target::check(&fs::read(seed.unwrap().path()).unwrap());
            }
        }
    )*};
}

replay!(apply builtin custom document patch protobuf request text);
