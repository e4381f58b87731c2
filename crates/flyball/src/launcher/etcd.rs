//! The three members of etcd under a local cluster: their ports, their certificates and their flags.
//!
//! etcd has a certificate authority of its own, so that no client of the API can reach it. That authority's
//! key is thrown away once it has signed for the members and for the API servers.

use std::{
    ffi::OsString,
    iter,
    net::{Ipv4Addr, TcpListener},
    ops::Range,
    path::PathBuf,
};

use anyhow::{Context, Result};
use flyball_credentials::files;
use itertools::Itertools;
use rcgen::{
    BasicConstraints, CertificateParams, CertifiedIssuer, DnType,
    ExtendedKeyUsagePurpose::{ClientAuth, ServerAuth},
    IsCa, KeyPair,
};
use serde::{Deserialize, Serialize};

use super::{folder::Folder, programs::arguments};

pub const MEMBERS: u16 = 3;
pub const MAX_API_SERVERS: u16 = 9;

/// Below the ports that Linux gives to outgoing connections, so that they stay free while the cluster is down.
const PORTS: Range<u16> = 20_000..29_000;
/// What it takes for etcd to accept every write that sled does.
const LIMITS: [&str; 3] =
    ["--max-request-bytes=10485760", "--max-txn-ops=8192", "--quota-backend-bytes=8589934592"];

/// The first of a run of loopback ports: the members' for clients, theirs for each other, and those of
/// the API servers after the first.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Ports(u16);

impl Ports {
    pub fn free() -> Result<Self> {
        let is_free = |port| TcpListener::bind((Ipv4Addr::LOCALHOST, port)).is_ok();
        let mut draws = iter::repeat_with(|| fastrand::u16(PORTS)).take(100);
        let first = draws.find(|&first| (first..first + 2 * MEMBERS + MAX_API_SERVERS).all(is_free));
        first.map(Self).context("cannot find free loopback ports for etcd")
    }

    pub fn api_server(self, index: u16) -> u16 {
        self.at(2 * MEMBERS + index)
    }

    fn for_clients(self, member: u16) -> String {
        url(self.at(member))
    }

    fn for_peers(self, member: u16) -> String {
        url(self.at(MEMBERS + member))
    }

    fn at(self, offset: u16) -> u16 {
        self.0.saturating_add(offset)
    }
}

pub fn url(port: u16) -> String {
    format!("https://127.0.0.1:{port}")
}

pub fn member_flags(folder: &Folder, ports: Ports, member: u16) -> Vec<OsString> {
    let (name, clients, peers) =
        (format!("etcd-{member}"), ports.for_clients(member), ports.for_peers(member));
    let cluster = (0..MEMBERS).map(|member| format!("etcd-{member}={}", ports.for_peers(member))).join(",");
    let mut flags = arguments!["--name", &name, "--data-dir", folder.data().join(&name)];
    flags.extend(arguments!["--listen-client-urls", &clients, "--advertise-client-urls", &clients]);
    flags.extend(arguments!["--listen-peer-urls", &peers, "--initial-advertise-peer-urls", &peers]);
    flags.extend(arguments!["--initial-cluster", cluster, "--log-level=warn"]);
    let Keys { authority, member, .. } = Keys::of(folder);
    for side in ["--", "--peer-"] {
        let flag = |name| format!("{side}{name}");
        flags.extend(arguments![flag("client-cert-auth"), flag("trusted-ca-file"), &authority]);
        flags.extend(arguments![flag("cert-file"), &member, flag("key-file"), &member]);
    }
    flags.extend(LIMITS.map(OsString::from));
    flags
}

/// The flags that connect an API server to etcd. Each server starts with another member.
pub fn client_flags(folder: &Folder, ports: Ports, server: u16) -> Vec<OsString> {
    let members = (server..server + MEMBERS).map(|turn| ports.for_clients(turn % MEMBERS)).join(",");
    let Keys { authority, client, .. } = Keys::of(folder);
    let keys =
        arguments!["--etcd-ca-file", authority, "--etcd-cert-file", &client, "--etcd-key-file", &client];
    [arguments!["--etcd-servers", members], keys].concat()
}

/// The last two each hold a certificate and its key.
pub struct Keys {
    authority: PathBuf,
    member: PathBuf,
    client: PathBuf,
}

impl Keys {
    pub fn of(folder: &Folder) -> Self {
        let file = |name| folder.path().join("credentials").join(name);
        Self {
            authority: file("etcd-ca.crt"),
            member: file("etcd-member.pem"),
            client: file("etcd-client.pem"),
        }
    }

    /// The authority is written last, so an interrupted attempt is made again whole.
    pub fn ensure(&self) -> Result<()> {
        if self.authority.exists() {
            return Ok(());
        }
        let params = |name: &str, hosts: Vec<String>| {
            let mut params = CertificateParams::new(hosts)?;
            params.distinguished_name.push(DnType::CommonName, name);
            anyhow::Ok(params)
        };
        let mut authority = params("flyball-etcd-ca", Vec::new())?;
        authority.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        let authority = CertifiedIssuer::self_signed(authority, KeyPair::generate()?)?;
        for (file, name, purposes) in [
            (&self.member, "etcd", vec![ServerAuth, ClientAuth]),
            (&self.client, "flyball-apiserver", vec![ClientAuth]),
        ] {
            let (mut holder, key) = (params(name, vec!["127.0.0.1".into()])?, KeyPair::generate()?);
            holder.extended_key_usages = purposes;
            files::replace(file, &(holder.signed_by(&key, &authority)?.pem() + &key.serialize_pem()))?;
        }
        Ok(files::replace(&self.authority, &authority.pem())?)
    }
}
