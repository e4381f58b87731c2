//! What the demo prints: numbered steps, the commands behind them, and times.

use std::{
    env,
    fmt::Display,
    io::{self, IsTerminal, Write},
    path::{Path, PathBuf},
    process::{Command, Stdio},
    time::Instant,
};

use anyhow::{Context, Result, ensure};

const BOLD: u8 = 1;
const DIM: u8 = 2;
const GREEN: u8 = 32;

pub struct Transcript {
    flyball: PathBuf,
    dir: PathBuf,
    steps: u32,
    in_colour: bool,
}

impl Transcript {
    pub fn new(dir: &Path) -> Result<Self> {
        let in_colour =
            io::stdout().is_terminal() && env::var_os("NO_COLOR").is_none_or(|value| value.is_empty());
        Ok(Self {
            flyball: env::current_exe()?.with_file_name("flyball"),
            dir: dir.into(),
            steps: 0,
            in_colour,
        })
    }

    pub fn dir(&self) -> &Path {
        &self.dir
    }

    pub fn pid_file(&self, daemon: &str) -> PathBuf {
        self.dir.join(format!("pids/{daemon}.pid"))
    }

    pub fn step(&mut self, title: impl Display) {
        self.steps += 1;
        println!("\n{}", self.paint(BOLD, format_args!("{}. {title}", self.steps)));
    }

    pub fn note(&self, line: impl Display) {
        println!("   {line}");
    }

    pub fn command(&self, line: impl Display) {
        self.note(self.paint(DIM, format_args!("$ {line}")));
    }

    pub fn timed(&self, outcome: impl Display, began: Instant) {
        self.note(self.paint(GREEN, format_args!("✓ {outcome} after {} ms", began.elapsed().as_millis())));
    }

    pub fn suggest(&self, commands: &[String]) {
        println!("\n{}", self.paint(BOLD, "The cluster is still running. Try:"));
        commands.iter().for_each(|command| self.note(command));
    }

    /// Shows a `flyball` command, and runs it with `input` on its standard input.
    pub fn flyball(&self, arguments: &[&str], input: &str) -> Result<()> {
        self.command(self.command_line(arguments));
        let mut command = Command::new(&self.flyball);
        command.args(arguments).arg("--dir").arg(&self.dir).stdin(Stdio::piped()).stdout(Stdio::piped());
        let mut child = command.spawn().with_context(|| format!("cannot run {}", self.flyball.display()))?;
        child.stdin.take().expect("it was piped").write_all(input.as_bytes())?;
        let output = child.wait_with_output()?;
        String::from_utf8_lossy(&output.stdout).lines().for_each(|line| self.note(line));
        ensure!(output.status.success(), "the demo stops here; `cargo xtask demo --help` lists its flags");
        Ok(())
    }

    /// A `flyball` command as it would be typed.
    pub fn command_line(&self, arguments: &[&str]) -> String {
        let (program, dir) = (shorten(&self.flyball), self.dir.to_string_lossy());
        let words = [&[program.as_str()], arguments, &["--dir", &dir]].concat();
        words.into_iter().map(quote).collect::<Vec<_>>().join(" ")
    }

    fn paint(&self, style: u8, text: impl Display) -> String {
        if self.in_colour { format!("\x1b[{style}m{text}\x1b[0m") } else { text.to_string() }
    }
}

/// The path from the current folder, if it lies inside.
pub fn shorten(path: &Path) -> String {
    let inside = env::current_dir().ok().and_then(|here| path.strip_prefix(here).ok());
    inside.filter(|inside| inside.iter().count() > 1).unwrap_or(path).display().to_string()
}

/// Makes `word` one word to a shell.
pub fn quote(word: &str) -> String {
    if word.chars().all(|c| c.is_ascii_alphanumeric() || "-_./=".contains(c)) {
        word.into()
    } else {
        format!("'{}'", word.replace('\'', r"'\''"))
    }
}
