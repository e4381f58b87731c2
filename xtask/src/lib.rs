//! Runs Cargo and other tools from a program that Cargo runs, for the tasks, the benchmarks and the end-to-end tests.

pub mod package;
pub mod tools;

use std::{
    env,
    ffi::OsStr,
    os::unix::process::CommandExt,
    path::{Path, PathBuf},
    process::{Command, Stdio},
};

use anyhow::{Context, Result, ensure};
use serde_json::Value;

/// Builds every program of the workspace in the profile of the calling program, and returns their folder.
pub fn build_programs() -> Result<PathBuf> {
    // Asking for examples turns on the features of the dev-dependencies, so that this build and
    // `cargo test --workspace` share one set of built dependencies.
    let mut build = cargo(["build", "--workspace", "--bins", "--examples"]);
    build.args((!cfg!(debug_assertions)).then_some("--release"));
    folder_of_programs(build)
}

/// Builds the programs as they are shipped and measured, and returns their folder.
pub fn build_dist_programs() -> Result<PathBuf> {
    folder_of_programs(cargo(["build", "--profile", "dist", "--locked"]))
}

/// The flag of a task that runs Flyball's programs.
#[derive(clap::Args)]
pub struct Programs {
    /// Use Flyball's programs in this folder, and build nothing
    #[arg(long, global = true, value_name = "DIR")]
    programs: Option<PathBuf>,
}

impl Programs {
    /// The folder that the flag names, or else the one that `build` makes.
    pub fn or_else(&self, build: fn() -> Result<PathBuf>) -> Result<PathBuf> {
        let Some(folder) = &self.programs else { return build() };
        ensure!(folder.join("flyball").is_file(), "{} has no program `flyball`", folder.display());
        Ok(folder.canonicalize()?)
    }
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
    remove_package_variables(&mut command);
    command
}

pub fn repository() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).with_file_name("")
}

/// Removes the variables that describe the package that is running. Build scripts such as ring's watch
/// them, and would run again, and rebuild all that depends on them, whenever they came or went.
pub fn remove_package_variables(command: &mut Command) {
    for (name, _) in env::vars_os() {
        if ["CARGO_PKG_", "CARGO_MANIFEST_", "OUT_DIR"]
            .iter()
            .any(|it| name.to_string_lossy().starts_with(it))
        {
            command.env_remove(name);
        }
    }
}

pub fn run(command: &mut Command) -> Result<()> {
    let words = [command.get_program()].into_iter().chain(command.get_args());
    let line = words.map(OsStr::to_string_lossy).collect::<Vec<_>>().join(" ");
    ensure!(command.status().with_context(|| format!("cannot run `{line}`"))?.success(), "`{line}` failed");
    Ok(())
}

/// Replaces this process, so that the command gets its signals. It returns only if that fails.
pub fn exec(command: &mut Command) -> Result<()> {
    Err(command.exec()).with_context(|| format!("cannot run {}", command.get_program().display()))
}
