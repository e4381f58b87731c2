//! The resolver settings of a node, and those of a pod from its `dnsPolicy` and `dnsConfig`.

use std::{io::ErrorKind, net::IpAddr, path::Path};

use anyhow::{Context, bail};
use flyball_files::ignore_error;
use flyball_node::pod::{DnsPolicy, Pod};
use flyball_runtime::DnsConfig;
use itertools::Itertools;

/// The limits of the C library's resolver.
const MAX_SERVERS: usize = 3;
const MAX_SEARCHES: usize = 32;
const MAX_SEARCH_BYTES: usize = 2048;

#[derive(Debug, Default, PartialEq)]
pub struct ResolvConf {
    pub servers: Vec<IpAddr>,
    searches: Vec<String>,
    options: Vec<String>,
}

impl ResolvConf {
    /// A machine without the file has no name server.
    pub async fn read(file: &Path) -> anyhow::Result<Self> {
        let bytes = ignore_error(ErrorKind::NotFound, tokio::fs::read(file).await);
        let bytes = bytes.with_context(|| format!("cannot read {}", file.display()))?;
        Ok(Self::parse(&String::from_utf8_lossy(&bytes)))
    }

    pub fn parse(text: &str) -> Self {
        let mut settings = Self::default();
        for line in text.lines() {
            let mut words = line.split_whitespace().take_while(|word| !word.starts_with(['#', ';']));
            match words.next() {
                Some("nameserver") => {
                    settings.servers.extend(words.next().and_then(|it| it.parse::<IpAddr>().ok()))
                }
                Some("search" | "domain") => {
                    let domains =
                        words.map(|domain| domain.trim_end_matches('.')).filter(|it| !it.is_empty());
                    settings.searches = domains.map(String::from).collect();
                }
                Some("options") => settings.options.extend(words.map(String::from)),
                _ => {}
            }
        }
        settings
    }

    fn for_policy(mut self, pod: &Pod, cluster_dns: IpAddr, domain: &str) -> Self {
        match (pod.spec.dns_policy, pod.spec.host_network) {
            (DnsPolicy::None, _) => Self::default(),
            (DnsPolicy::Default | DnsPolicy::ClusterFirst, true) => self,
            (DnsPolicy::Default, false) => {
                // A pod cannot reach the node's loopback, but cluster DNS can, and forwards there.
                self.servers
                    .iter_mut()
                    .filter(|server| server.is_loopback())
                    .for_each(|it| *it = cluster_dns);
                self
            }
            (DnsPolicy::ClusterFirst, false) | (DnsPolicy::ClusterFirstWithHostNet, _) => {
                let own = [
                    format!("{}.svc.{domain}", pod.metadata.namespace),
                    format!("svc.{domain}"),
                    domain.into(),
                ];
                let searches = own.into_iter().chain(self.searches).collect();
                Self { servers: vec![cluster_dns], searches, options: vec!["ndots:5".into()] }
            }
        }
    }

    /// The settings of a pod on the node that has these.
    pub fn for_pod(self, pod: &Pod, cluster_dns: IpAddr, domain: &str) -> anyhow::Result<DnsConfig> {
        let Self { servers, searches, mut options } = self.for_policy(pod, cluster_dns, domain);
        let own = pod.spec.dns_config.as_deref().cloned().unwrap_or_default();
        for option in own.options.into_iter().flatten() {
            let name = option.name.unwrap_or_default();
            options.retain(|earlier| earlier.split(':').next() != Some(&name));
            options.push([name].into_iter().chain(option.value.filter(|value| !value.is_empty())).join(":"));
        }
        if let Some(option) =
            options.iter().find(|it| it.contains(|c: char| c.is_whitespace() || c.is_control()))
        {
            bail!("the option {option:?} in dnsConfig is not one word");
        }
        let servers = servers.iter().map(IpAddr::to_string).chain(own.nameservers.into_iter().flatten());
        let searches =
            searches.into_iter().chain(own.searches.into_iter().flatten()).unique().take(MAX_SEARCHES);
        let fitting = searches.scan(0, |bytes, domain| {
            *bytes += domain.len() + 1;
            (*bytes <= MAX_SEARCH_BYTES + 1).then_some(domain)
        });
        Ok(DnsConfig {
            servers: servers.unique().take(MAX_SERVERS).collect(),
            searches: fitting.collect(),
            options,
        })
    }
}
