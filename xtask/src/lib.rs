//! Runs Cargo and Python from a program that Cargo runs, for the tasks and for the end-to-end tests.

pub mod package;

use std::{
    env,
    ffi::OsStr,
    fs,
    path::{Path, PathBuf},
    process::{Command, Stdio},
};

use anyhow::{Context, Result, ensure};
use serde_json::Value;

/// Builds every program of the workspace, and returns the folder that holds them.
pub fn build_programs() -> Result<PathBuf> {
    build_programs_with(!cfg!(debug_assertions))
}

/// Like [`build_programs`], whichever way this program was built itself.
pub fn build_programs_with(optimisation: bool) -> Result<PathBuf> {
    // Asking for examples turns on the features of the dev-dependencies, so that this build and
    // `cargo test --workspace` share one set of built dependencies.
    let mut build = cargo(["build", "--workspace", "--bins", "--examples"]);
    build.args(optimisation.then_some("--release"));
    folder_of_programs(build)
}

/// Builds the programs that are shipped, optimised, and returns the folder that holds them.
pub fn build_release_programs() -> Result<PathBuf> {
    // Naming packages would change the dependencies' features, and so undo a plain `cargo build --release`.
    folder_of_programs(cargo(["build", "--release", "--locked"]))
}

fn folder_of_programs(mut build: Command) -> Result<PathBuf> {
    let output = build.arg("--message-format=json-render-diagnostics").stderr(Stdio::inherit()).output()?;
    ensure!(output.status.success(), "the build failed");
    let messages = serde_json::Deserializer::from_slice(&output.stdout).into_iter::<Value>();
    let mut programs =
        messages.flatten().filter_map(|message| message["executable"].as_str().map(PathBuf::from));
    let flyball = programs.find(|program| program.ends_with("flyball")).context("Cargo built no flyball")?;
    Ok(flyball.with_file_name(""))
}

pub fn cargo<'a>(arguments: impl IntoIterator<Item = &'a str>) -> Command {
    let mut command = Command::new(env::var_os("CARGO").unwrap_or("cargo".into()));
    command.args(arguments).current_dir(repository());
    leave_package(&mut command);
    command
}

pub fn repository() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).with_file_name("")
}

/// Removes the variables that describe the package that is running. Build scripts such as ring's watch
/// them, and would run again, and rebuild all that depends on them, whenever they came or went.
pub fn leave_package(command: &mut Command) {
    for (name, _) in env::vars_os() {
        if ["CARGO_PKG_", "CARGO_MANIFEST_", "OUT_DIR"]
            .iter()
            .any(|it| name.to_string_lossy().starts_with(it))
        {
            command.env_remove(name);
        }
    }
}

/// The interpreter of a virtual environment that has the pinned packages, which is made on first use.
pub fn python() -> Result<PathBuf> {
    let (environment, wanted) =
        (repository().join("target/python"), python_sources().join("requirements.txt"));
    let (python, installed) = (environment.join("bin/python"), environment.join("requirements.txt"));
    if fs::read(&installed).ok() != Some(fs::read(&wanted)?) {
        run(Command::new("python3").args(["-m", "venv", "--clear"]).arg(&environment))?;
        run(Command::new(&python).args(["-m", "pip", "install", "--quiet", "--requirement"]).arg(&wanted))?;
        fs::copy(wanted, installed)?;
    }
    Ok(python)
}

pub fn python_sources() -> PathBuf {
    repository().join("tests/tests/operators/python")
}

pub fn run(command: &mut Command) -> Result<()> {
    let words = [command.get_program()].into_iter().chain(command.get_args());
    let line = words.map(OsStr::to_string_lossy).collect::<Vec<_>>().join(" ");
    ensure!(command.status().with_context(|| format!("cannot run `{line}`"))?.success(), "`{line}` failed");
    Ok(())
}
