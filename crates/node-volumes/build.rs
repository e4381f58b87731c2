//! Compiles the clients of CSI with protox, so that building needs no `protoc`.

use std::error::Error;

const ROOT: &str = "../../proto";
const FILES: [&str; 2] = ["csi/node.proto", "csi/registration.proto"];

fn main() -> Result<(), Box<dyn Error>> {
    FILES.iter().for_each(|file| println!("cargo::rerun-if-changed={ROOT}/{file}"));
    let descriptors = protox::compile(FILES, [ROOT])?;
    tonic_prost_build::configure().build_server(false).build_transport(false).compile_fds(descriptors)?;
    Ok(())
}
