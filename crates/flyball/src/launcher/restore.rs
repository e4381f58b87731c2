//! Loads a backup into a state folder, and leaves that for the next `up`.

use anyhow::{Result, ensure};
use clap::ValueEnum;

use super::{
    Folder, Process, Role, apiserver, arguments,
    network::Network,
    settings::{Runtime, Wishes},
    startup::Startup,
    unless_interrupted,
};
use crate::{backup::Source, terminal};

pub async fn restore(folder: &Folder, mut wishes: Wishes, source: &Source) -> Result<()> {
    super::programs::withhold_inherited_descriptors()?;
    folder.create()?;
    let _lock = folder.lock()?;
    for daemon in folder.daemons()?.into_iter().filter(|daemon| daemon.role != Role::Etcd) {
        let runs = Process::find(folder, daemon).await?.is_some();
        ensure!(
            !runs,
            "a cluster is running in {folder}; stop it with `flyball down`, or choose another --dir"
        );
    }

    let (range, nodes) = (&source.summary.service_range, source.summary.nodes.try_into().unwrap_or(u16::MAX));
    let (remembered, network) = (folder.settings()?, Network::with_services(range));
    wishes.nodes.get_or_insert(nodes);
    if remembered.is_none() {
        let as_before = source.summary.runtime.as_ref().and_then(|name| Runtime::from_str(name, false).ok());
        wishes.runtime = wishes.runtime.or(as_before);
    }
    let mut settings = wishes.settle(remembered.as_ref())?;
    settings.network = network.unwrap_or(settings.network);
    if remembered.is_none() {
        folder.remember(&settings)?;
    }

    let startup = Startup::new(folder, &settings);
    let load = async {
        let place = [startup.ensure_store().await?, arguments!["--pki-dir", folder.pki()]];
        apiserver([source.arguments.clone(), place.concat()].concat(), []).await
    };
    let outcome = unless_interrupted(load).await;
    startup.undo().await;
    outcome?;
    if settings.runtime == Runtime::Process && network.is_none() {
        terminal::warn(format_args!("the Services keep addresses in {range}, which pods here cannot reach"));
    }
    folder.remember(&settings)
}
