//! Writes the rules with the `nft` program, each script as one transaction, and notices when somebody
//! else changes them.

use std::{io, os::fd::OwnedFd, process::Stdio};

use anyhow::{Context, ensure};
use rustix::{
    io::Errno,
    net::{self, RecvFlags, SocketFlags},
};
use serde::Deserialize;
use tokio::{
    io::{AsyncWriteExt, Interest, unix::AsyncFd},
    process::Command,
};

use crate::{
    netfilter::{self, DATAGRAM_BYTES},
    rules::{Ruleset, TABLE, TABLE_NAME, TableObject},
};

const NOTIFICATIONS: u32 = 1 << (libc::NFNLGRP_NFTABLES - 1);
/// In the messages about tables, chains, rules, sets and elements alike.
const TABLE_ATTRIBUTE: u16 = 1;

pub struct Nft {
    notifications: AsyncFd<OwnedFd>,
    /// Seen among the notifications of the agent's own write.
    has_foreign_change: bool,
}

impl Nft {
    pub async fn open() -> anyhow::Result<Self> {
        run(&["--check", "--file", "-"], &format!("add table {TABLE}")).await?;
        let socket =
            netfilter::socket(NOTIFICATIONS, SocketFlags::NONBLOCK).context("cannot watch nftables")?;
        Ok(Self { notifications: super::async_fd(socket)?, has_foreign_change: false })
    }

    /// After a failure, only [`rewrite`](Self::rewrite) brings the kernel back in step.
    pub async fn update(&mut self, ruleset: &mut Ruleset) -> anyhow::Result<()> {
        let script = ruleset.incremental_script();
        if script.is_empty() { Ok(()) } else { self.apply(&script).await }
    }

    pub async fn rewrite(&mut self, ruleset: &mut Ruleset) -> anyhow::Result<()> {
        self.drain(None);
        self.has_foreign_change = false;
        self.apply(&ruleset.full_script(&contents().await?)).await
    }

    /// Cancelling it loses nothing.
    pub async fn wait_for_foreign_change(&mut self) {
        while !self.has_foreign_change {
            let Ok(mut readiness) = self.notifications.ready(Interest::READABLE | Interest::ERROR).await
            else {
                return;
            };
            readiness.clear_ready();
            self.drain(None);
        }
    }

    async fn apply(&mut self, script: &str) -> anyhow::Result<()> {
        let (process, _) = run(&["--file", "-"], script).await?;
        self.drain(process);
        Ok(())
    }

    /// Reads the notifications that are waiting, among which those of the process `own` are expected.
    fn drain(&mut self, own: Option<u32>) {
        let mut datagram = vec![0; DATAGRAM_BYTES];
        loop {
            self.has_foreign_change |=
                match net::recv(&self.notifications, &mut datagram[..], RecvFlags::empty()) {
                    Ok((length, _)) => netfilter::messages(&datagram[..length])
                        .any(|message| Some(message.origin) != own && is_about_table(&message)),
                    // Some were lost. A large write of the agent's own does that.
                    Err(Errno::NOBUFS) => own.is_none(),
                    Err(_) => return,
                };
        }
    }
}

fn is_about_table(message: &netfilter::Message) -> bool {
    let table = message.attributes().and_then(|all| netfilter::attribute(all, &[TABLE_ATTRIBUTE]));
    table.and_then(|name| name.strip_suffix(b"\0")) == Some(TABLE_NAME.as_bytes())
}

/// A machine without nft has never had the table.
pub async fn remove_table() -> anyhow::Result<()> {
    let is_missing = |error: &io::Error| error.kind() == io::ErrorKind::NotFound;
    match run(&["--file", "-"], &format!("add table {TABLE}\ndelete table {TABLE}")).await {
        Err(error) if !error.downcast_ref::<io::Error>().is_some_and(is_missing) => Err(error),
        _ => Ok(()),
    }
}

/// The chains, sets and maps of the agent's table, which need not exist.
async fn contents() -> anyhow::Result<Vec<TableObject>> {
    #[derive(Deserialize)]
    struct Listing {
        nftables: Vec<Entry>,
    }
    #[derive(Deserialize)]
    struct Entry {
        chain: Option<Object>,
        #[serde(alias = "map")]
        set: Option<Object>,
    }
    #[derive(Deserialize)]
    struct Object {
        table: String,
        name: String,
        handle: u64,
    }
    let mut found = Vec::new();
    for kind in ["chains", "sets", "maps"] {
        let (_, listing) = run(&["--json", "--terse", "list", kind, "ip"], "").await?;
        let listing: Listing = serde_json::from_slice(&listing).context("cannot read what nft lists")?;
        for Entry { chain, set } in listing.nftables {
            let is_ours = |object: &Object| object.table == TABLE_NAME;
            found.extend(chain.filter(is_ours).map(|chain| TableObject::Chain(chain.handle)));
            found.extend(
                set.filter(is_ours).map(|Object { handle, name, .. }| TableObject::Set { handle, name }),
            );
        }
    }
    Ok(found)
}

/// Returns the id that the process had, and what it printed.
async fn run(arguments: &[&str], input: &str) -> anyhow::Result<(Option<u32>, Vec<u8>)> {
    let mut command = Command::new("nft");
    command.args(arguments).stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
    let mut child = command.kill_on_drop(true).spawn().context("cannot run nft, of the package nftables")?;
    let (process, mut stdin) = (child.id(), child.stdin.take().expect("it was asked for"));
    let feed = async move { stdin.write_all(input.as_bytes()).await };
    let (fed, output): (io::Result<()>, _) = tokio::join!(feed, child.wait_with_output());
    let output = output?;
    let last_problem = String::from_utf8_lossy(&output.stderr);
    ensure!(output.status.success(), "nft has failed: {}", last_problem.lines().next().unwrap_or_default());
    fed?;
    Ok((process, output.stdout))
}
