//! Runs a command, and asserts how it exits.

use std::process::{Command, Output};

pub trait Run {
    /// Returns the standard output.
    fn succeeds(&mut self) -> String;
    /// Expects an orderly failure, not a panic or a signal, and returns the standard error.
    fn fails(&mut self) -> String;

    #[track_caller]
    fn fails_with(&mut self, cause: &str) {
        let stderr = self.fails();
        assert!(stderr.contains(cause), "expected {cause:?} in:\n{stderr}");
    }
}

impl Run for Command {
    #[track_caller]
    fn succeeds(&mut self) -> String {
        String::from_utf8(run(self, &[0]).stdout).unwrap()
    }

    #[track_caller]
    fn fails(&mut self) -> String {
        String::from_utf8(run(self, &[1, 2]).stderr).unwrap()
    }
}

#[track_caller]
fn run(command: &mut Command, codes: &[i32]) -> Output {
    let output = command.output().unwrap_or_else(|error| panic!("cannot run {command:?}: {error}"));
    let (stdout, stderr) = (String::from_utf8_lossy(&output.stdout), String::from_utf8_lossy(&output.stderr));
    let is_expected = output.status.code().is_some_and(|code| codes.contains(&code));
    assert!(is_expected, "{command:?} ended with {}\n{stdout}{stderr}", output.status);
    output
}
