//! A machine on which Flyball is installed: where its files lie, who owns them, and its systemd units.
//!
//! | Path | Owner | Holds |
//! |---|---|---|
//! | `/etc/flyball/DAEMON.env` | root | The settings of each daemon that the machine runs |
//! | `/etc/flyball/DAEMON.env.off` | root | Those of a disabled daemon, in case it is enabled again |
//! | `/etc/flyball/pki/` | flyball | A control plane's keys, and `admin.kubeconfig` |
//! | `/var/lib/flyball/DAEMON/` | flyball, or root for the agent | The daemon's data and its `kubeconfig` |
//!
//! The settings are written last, so an `init` or `join` that fails before systemd is asked can simply
//! be run again.

mod control_plane;
mod environment;
mod init;
mod join;
mod node;
mod pin;

use std::{
    ffi::OsStr,
    fs::{self, Permissions},
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, ensure};
use flyball_credentials::files;
use itertools::Itertools;
use tokio::process::Command;

use self::environment::Environment;
pub use self::{init::Init, join::Join};
use crate::{
    launcher::{self, DEFAULT_FOLDER, Role, arguments},
    terminal,
};

const USER: &str = "flyball";
const TARGET: &str = "flyball.target";
const CONTROL_PLANE: [Role; 3] = [Role::ApiServer, Role::ControllerManager, Role::Scheduler];

/// The flags that `init` and `join` share.
#[derive(clap::Args)]
#[command(next_help_heading = "Installation")]
struct InstallArgs {
    /// Write under this folder in place of /, as the present user
    #[arg(long, value_name = "DIR", default_value = "/", hide_default_value = true)]
    root: PathBuf,

    /// Write the files, and leave systemd alone
    #[arg(long)]
    no_start: bool,

    /// Set up a machine again, and stop the daemons that these flags leave out. Its data stays, and so do
    /// the settings that no flag covers
    #[arg(long)]
    force: bool,
}

/// The daemons that a machine is to run, with their settings.
type Daemons = Vec<(Role, Environment)>;

impl InstallArgs {
    /// Checks beforehand for whatever would make the installation fail halfway.
    async fn begin(&self, has_control_plane: bool) -> Result<Machine> {
        let machine = Machine::at(&self.root)?;
        ensure!(machine.is_host() || self.no_start, "systemd does not look under --root; add --no-start");
        ensure!(
            !machine.is_host() || rustix::process::geteuid().is_root(),
            "only root can set up this machine"
        );
        if let Some(role) = machine.roles().next() {
            let file = machine.settings(role);
            ensure!(
                self.force,
                "this machine is set up already, as {} shows; --force does it again",
                file.display()
            );
        }
        if machine.is_host() && has_control_plane {
            let missing =
                format!("the control plane runs as the user {USER}, which Flyball's package creates");
            run("id", [USER]).await.context(missing)?;
        }
        if !self.no_start {
            let missing = "install Flyball's package for its systemd units, or add --no-start";
            run("systemctl", ["cat", TARGET]).await.context(missing)?;
        }
        Ok(machine)
    }

    async fn finish(&self, machine: &Machine, daemons: Daemons) -> Result<()> {
        if daemons.iter().any(|(role, _)| CONTROL_PLANE.contains(role)) {
            machine.chown_control_plane().await?;
        }
        for (role, changes) in &daemons {
            machine.configure(*role, changes)?;
        }
        self.disable_others(machine, &daemons).await?;
        let names = daemons.iter().map(|(role, _)| role.name()).join(", ");
        if self.no_start {
            return terminal::say(format_args!("Set up {names}, and started nothing."));
        }
        let units = daemons.iter().map(|(role, _)| unit(*role)).collect_vec();
        let systemctl = async |verb: &str, units: &[String]| {
            run("systemctl", [verb].into_iter().chain(units.iter().map(String::as_str))).await
        };
        systemctl("enable", &[&units[..], &[TARGET.into()]].concat()).await?;
        // One by one, so that a failure of the API server is reported, and not waited for by the others.
        for unit in units.chunks(1) {
            systemctl("restart", unit).await?;
        }
        systemctl("start", &[TARGET.into()]).await?;
        terminal::say(format_args!("Started {names}."))
    }

    /// Stops and disables the machine's daemons that are not among `daemons`. A node's pods are stopped with its agent.
    async fn disable_others(&self, machine: &Machine, daemons: &Daemons) -> Result<()> {
        let others =
            machine.roles().filter(|role| daemons.iter().all(|(kept, _)| kept != role)).collect_vec();
        if others.is_empty() {
            return Ok(());
        }
        // The API server goes last, so that the leaders can hand over.
        for &role in others.iter().rev() {
            if !self.no_start {
                run("systemctl", ["disable", "--now", unit(role).as_str()]).await?;
                if role == Role::NodeAgent {
                    let state = machine.data_in_use(role, node::STATE_DIR)?;
                    launcher::run(role, arguments!["stop-pods", "--state-dir", state]).await?;
                }
            }
            machine.disable(role)?;
        }
        let names = others.iter().map(|role| role.name()).join(", ");
        let advice = if self.no_start { " Stop what still runs." } else { "" };
        terminal::say(format_args!("This machine no longer has {names}. Data and keys stay.{advice}"))
    }
}

pub struct Machine {
    root: PathBuf,
}

impl Machine {
    pub fn at(root: &Path) -> Result<Self> {
        Ok(Self {
            root: std::path::absolute(root).with_context(|| format!("cannot use the folder {root:?}"))?,
        })
    }

    /// This machine, if it has a control plane and the working folder has no cluster of its own.
    pub fn installed_unless_local_cluster() -> Option<Self> {
        Some(Self { root: "/".into() })
            .filter(|it| it.runs(Role::ApiServer) && !Path::new(DEFAULT_FOLDER).exists())
    }

    pub fn admin_kubeconfig(&self) -> PathBuf {
        self.pki().join("admin.kubeconfig")
    }

    fn is_host(&self) -> bool {
        self.root == Path::new("/")
    }

    fn roles(&self) -> impl Iterator<Item = Role> {
        CONTROL_PLANE.into_iter().chain([Role::NodeAgent]).filter(|&role| self.runs(role))
    }

    fn runs(&self, role: Role) -> bool {
        self.settings(role).exists()
    }

    fn settings(&self, role: Role) -> PathBuf {
        self.root.join(format!("etc/flyball/{}.env", role.name()))
    }

    fn disabled_settings(&self, role: Role) -> PathBuf {
        self.settings(role).with_extension("env.off")
    }

    fn pki(&self) -> PathBuf {
        self.root.join("etc/flyball/pki")
    }

    fn data(&self, role: Role) -> PathBuf {
        self.root.join("var/lib/flyball").join(role.name())
    }

    /// The operator may have moved the data, and pointed `variable` at it.
    fn data_in_use(&self, role: Role, variable: &str) -> Result<PathBuf> {
        Ok(self.environment(role)?.get(variable).map_or_else(|| self.data(role), PathBuf::from))
    }

    fn kubeconfig(&self, role: Role) -> PathBuf {
        self.data(role).join("kubeconfig")
    }

    fn client_settings(&self, role: Role) -> Environment {
        let mut settings = Environment::default();
        settings.set("FLYBALL_KUBECONFIG", self.kubeconfig(role));
        settings
    }

    /// Empty for a daemon that has never been set up.
    fn latest_settings(&self, role: Role) -> Result<String> {
        let file = if self.runs(role) { self.settings(role) } else { self.disabled_settings(role) };
        Ok(files::find(&file)?.unwrap_or_default())
    }

    fn environment(&self, role: Role) -> Result<Environment> {
        Environment::parse(&self.latest_settings(role)?)
            .with_context(|| format!("cannot read {}", self.settings(role).display()))
    }

    fn configure(&self, role: Role, changes: &Environment) -> Result<()> {
        let (file, disabled) = (self.settings(role), self.disabled_settings(role));
        create_public(&file.with_file_name(""))?;
        files::replace(&file, &changes.merged_into(&self.latest_settings(role)?)?)?;
        if disabled.exists() {
            fs::remove_file(&disabled).with_context(|| format!("cannot remove {}", disabled.display()))?;
        }
        Ok(())
    }

    /// Keeps the daemon from starting. Its settings are not thrown away, since they say where its data is.
    fn disable(&self, role: Role) -> Result<()> {
        let file = self.settings(role);
        fs::rename(&file, self.disabled_settings(role))
            .with_context(|| format!("cannot rename {}", file.display()))
    }

    /// Gives the control plane's files to its user.
    async fn chown_control_plane(&self) -> Result<()> {
        if !self.is_host() {
            return Ok(());
        }
        let folders = CONTROL_PLANE.map(|role| self.data(role)).into_iter().chain([self.pki()]);
        let flags = ["--recursive".into(), "--no-dereference".into(), format!("{USER}:").into()];
        run("chown", flags.into_iter().chain(folders)).await
    }
}

fn unit(role: Role) -> String {
    format!("{}.service", role.program())
}

fn host_name() -> String {
    rustix::system::uname().nodename().to_string_lossy().to_lowercase()
}

/// Makes a private folder, in a parent that every daemon's user can pass through.
fn create_private(folder: &Path) -> Result<()> {
    create_public(&folder.with_file_name(""))?;
    Ok(files::create_folder(folder)?)
}

/// Makes a folder that all can look into, whatever the umask.
fn create_public(folder: &Path) -> Result<()> {
    let shared =
        fs::create_dir_all(folder).and_then(|()| fs::set_permissions(folder, Permissions::from_mode(0o755)));
    shared.with_context(|| format!("cannot make the folder {}", folder.display()))
}

async fn run(program: &str, arguments: impl IntoIterator<Item: AsRef<OsStr>>) -> Result<()> {
    let output = Command::new(program).args(arguments).output().await;
    let output = output.with_context(|| format!("cannot run {program}"))?;
    let said = String::from_utf8_lossy(&output.stderr);
    ensure!(output.status.success(), "{program} ended with {}\n{said}", output.status);
    Ok(())
}
