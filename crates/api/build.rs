//! Compiles `proto/` with protox, so that building needs no `protoc`.

use std::{env, error::Error, fs, path::Path};

/// Holds a link into the workspace's `proto/`, so that `cargo package` takes the files along.
const ROOT: &str = "proto";
const FILES: [&str; 4] = [
    "flyball/v1/objects.proto",
    "flyball/v1/elections.proto",
    "flyball/v1/nodes.proto",
    "flyball/v1/cluster.proto",
];

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed={ROOT}/flyball");
    let mut compiler = protox::Compiler::new([ROOT])?;
    compiler.include_source_info(true).open_files(FILES)?;
    fs::write(
        Path::new(&env::var("OUT_DIR")?).join("descriptors.bin"),
        compiler.encode_file_descriptor_set(),
    )?;
    tonic_prost_build::configure()
        .build_transport(false)
        .bytes(".")
        .compile_fds(compiler.file_descriptor_set())?;
    Ok(())
}
