//! `flyball init`: the first machine of a cluster.

use std::path::PathBuf;

use anyhow::Result;
use flyball_credentials::files;
use ipnet::IpNet;

use super::{
    Environment, InstallArgs, Machine,
    control_plane::{SERVICE_RANGE, ServerArgs},
    node::NodeArgs,
};
use crate::{
    backup::BackupFile,
    credentials::{NODE_TOKEN_SECONDS, join_line},
    launcher::{self, arguments},
    terminal,
};

#[derive(clap::Args)]
pub struct Init {
    /// The addresses that Services get [default: 10.96.0.0/16]
    #[arg(long, value_name = "CIDR", conflicts_with = "restore")]
    service_range: Option<IpNet>,

    /// Begin with the cluster in this backup. With --force it replaces any that is here
    #[arg(long, value_name = "FILE")]
    restore: Option<PathBuf>,

    /// The cluster's encryption.key, for a backup that was taken without it
    #[arg(long, value_name = "FILE", requires = "restore")]
    encryption_keys: Option<PathBuf>,

    #[command(flatten)]
    server: ServerArgs,
    #[command(flatten)]
    etcd: EtcdArgs,
    #[command(flatten)]
    node: NodeArgs,
    #[command(flatten)]
    install: InstallArgs,
}

impl Init {
    pub async fn run(self) -> Result<()> {
        let (name, url) = (self.node.name()?, self.server.url()?);
        let machine = self.install.begin(true).await?;
        self.node.check_route(&machine, &url).await?;
        let backup = match &self.restore {
            Some(file) => {
                Some(BackupFile::check(file, self.encryption_keys.as_deref(), self.install.force).await?)
            }
            None => None,
        };

        machine.prepare_control_plane()?;
        let mut server = self.server.settings(&machine, &name, &[])?;
        self.etcd.add_to(&mut server, &machine)?;
        if let Some(range) = self.service_range {
            server.set(SERVICE_RANGE, range.to_string());
        }
        if let Some(backup) = &backup {
            machine.load(backup, &mut server).await?;
        }
        let invite = arguments!["invite", "--seconds", NODE_TOKEN_SECONDS.to_string()];
        let token = launcher::apiserver(invite, server.variables()).await?;
        if !self.node.no_node {
            machine.issue_to_own_node(&server, &name).await?;
        }
        let mut daemons = machine.control_plane_daemons(server).await?;
        daemons.extend(self.node.settings(&machine)?);
        self.install.finish(&machine, daemons).await?;

        let kubeconfig = machine.admin_kubeconfig();
        terminal::say(format_args!(
            "The API server keeps the administrator's kubeconfig in {}",
            kubeconfig.display()
        ))?;
        terminal::say(
            "To add a node within a day, run this on it as root. `flyball token` makes a new line.",
        )?;
        terminal::say(join_line(&[&url], token.trim(), false)?)
    }
}

#[derive(clap::Args)]
#[command(next_help_heading = "An existing etcd, in place of sled")]
struct EtcdArgs {
    /// Its members' client URLs
    #[arg(long, value_name = "URL,...")]
    etcd_servers: Option<String>,

    /// The certificate authority behind its certificates. Like the next two, it is copied
    #[arg(long, value_name = "FILE", requires = "etcd_servers")]
    etcd_ca_file: Option<PathBuf>,

    /// The client certificate to show it
    #[arg(long, value_name = "FILE", requires_all = ["etcd_key_file", "etcd_ca_file"])]
    etcd_cert_file: Option<PathBuf>,

    /// That certificate's key
    #[arg(long, value_name = "FILE", requires = "etcd_cert_file")]
    etcd_key_file: Option<PathBuf>,

    /// What this cluster's keys in it start with [default: /flyball]
    #[arg(long, value_name = "PREFIX", requires = "etcd_servers")]
    etcd_prefix: Option<String>,
}

impl EtcdArgs {
    /// Without these flags, a machine that is set up again stays with the store that it has.
    fn add_to(&self, server: &mut Environment, machine: &Machine) -> Result<()> {
        let Some(servers) = &self.etcd_servers else { return Ok(()) };
        server.set("FLYBALL_ETCD_SERVERS", servers);
        server.set_or_clear("FLYBALL_ETCD_PREFIX", self.etcd_prefix.as_ref());
        for (variable, file) in [
            ("FLYBALL_ETCD_CA_FILE", &self.etcd_ca_file),
            ("FLYBALL_ETCD_CERT_FILE", &self.etcd_cert_file),
            ("FLYBALL_ETCD_KEY_FILE", &self.etcd_key_file),
        ] {
            let copy = file.as_ref().map(|file| machine.keep_file(variable, &files::read(file)?));
            server.set_or_clear(variable, copy.transpose()?);
        }
        Ok(())
    }
}
