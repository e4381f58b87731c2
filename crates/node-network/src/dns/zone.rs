//! The cluster's names, as version 1.1 of Kubernetes' specification of DNS-based service discovery has them.
//!
//! Records are made when they are asked for. A name that has names below it exists, with no records.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
};

use flyball_api::{
    ObjectKey, SmolStr,
    kinds::{EndpointSlice, Protocol, Service},
};
use hickory_proto::rr::{
    Name, RData, Record, RecordType,
    rdata::{CNAME, PTR, SOA, SRV, TXT},
};
use itertools::Itertools;

use crate::service;

/// Also for the absence of a name.
const TTL: u32 = 5;
const SPECIFICATION: &str = "1.1.0";

pub struct Zone {
    domain: Name,
    services: BTreeMap<ObjectKey, Entry>,
    /// Each address, with a Service and a host that have it.
    reverse: BTreeSet<(IpAddr, ObjectKey, Host)>,
}

/// The label of an endpoint. Empty stands for the Service itself.
type Host = SmolStr;

#[derive(Default)]
struct Entry {
    alias: Option<Name>,
    hosts: BTreeSet<(Host, IpAddr)>,
    ports: Vec<Port>,
}

struct Port {
    name: SmolStr,
    protocol: Protocol,
    targets: BTreeSet<(Host, u16)>,
}

pub enum Lookup {
    /// `addresses` are those of the hosts that the answers name.
    Records {
        answers: Vec<Record>,
        addresses: Vec<Record>,
    },
    /// The record, and the name at which the search goes on.
    Alias(Box<Record>, Name),
    NoSuchName,
    OutsideZone,
}

impl Zone {
    pub fn new(domain: &str) -> anyhow::Result<Self> {
        Ok(Self { domain: absolute(domain)?, services: BTreeMap::new(), reverse: BTreeSet::new() })
    }

    pub fn clear(&mut self) {
        (self.services, self.reverse) = Default::default();
    }

    pub fn set(&mut self, key: &ObjectKey, service: Option<&Service>, slices: &[&EndpointSlice]) {
        for (host, address) in self.services.remove(key).into_iter().flat_map(|entry| entry.hosts) {
            self.reverse.remove(&(address, key.clone(), host));
        }
        if let Some(entry) = service.map(|service| Entry::of(service, slices)) {
            self.reverse
                .extend(entry.hosts.iter().map(|(host, address)| (*address, key.clone(), host.clone())));
            self.services.insert(key.clone(), entry);
        }
    }

    pub fn covers(&self, name: &Name) -> bool {
        self.domain.zone_of(name) || !self.pointers(name).is_empty()
    }

    pub fn find(&self, name: &Name, kind: RecordType) -> Lookup {
        let data = match self.domain.zone_of(name) {
            true => self.data(name, kind),
            false if self.covers(name) => Some(self.pointers(name)),
            false => return Lookup::OutsideZone,
        };
        let Some(mut data) = data else { return Lookup::NoSuchName };
        let record = |name: &Name, data| Record::from_rdata(name.clone(), TTL, data);
        let is_wanted = |data: &RData| kind == RecordType::ANY || data.record_type() == kind;
        if let [alias @ RData::CNAME(CNAME(target))] = &data[..]
            && !is_wanted(alias)
        {
            return Lookup::Alias(record(name, alias.clone()).into(), target.clone());
        }
        data.retain(is_wanted);
        let targets =
            data.iter().filter_map(|data| if let RData::SRV(srv) = data { Some(&srv.target) } else { None });
        let addresses_of =
            |target| self.data(target, RecordType::A).into_iter().flatten().map(move |it| record(target, it));
        let addresses = targets.unique().flat_map(addresses_of).collect();
        Lookup::Records { answers: data.into_iter().map(|data| record(name, data)).collect(), addresses }
    }

    /// What tells a resolver for how long a name or a record is absent.
    pub fn authority(&self) -> Record {
        let start = SOA::new(self.domain.clone(), self.domain.clone(), 1, 7200, 1800, 86400, TTL);
        Record::from_rdata(self.domain.clone(), TTL, RData::SOA(start))
    }

    /// The data of a name within the domain, if it exists: at least that of this kind.
    fn data(&self, name: &Name, kind: RecordType) -> Option<Vec<RData>> {
        let name = name.to_lowercase();
        let below = name.iter().rev().skip(self.domain.iter().len());
        let labels: Vec<_> = below.map(str::from_utf8).try_collect().ok()?;
        match labels[..] {
            [] => Some(vec![self.authority().data]),
            ["dns-version"] => Some(vec![RData::TXT(TXT::try_from(SPECIFICATION.to_owned()).ok()?)]),
            ["svc"] | ["pod"] | ["pod", _] => Some(Vec::new()),
            ["pod", _, address] => Some(vec![undashed(address)?.into()]),
            ["svc", namespace] => {
                let (next, _) = self.services.range(ObjectKey::new(namespace, "")..).next()?;
                (next.namespace == namespace).then(Vec::new)
            }
            ["svc", namespace, service, ref rest @ ..] => {
                self.service_data(&ObjectKey::new(namespace, service), rest, kind)
            }
            _ => None,
        }
    }

    /// `below` are the labels under the Service's own, from right to left.
    fn service_data(&self, key: &ObjectKey, below: &[&str], kind: RecordType) -> Option<Vec<RData>> {
        let entry = self.services.get(key)?;
        let locate =
            |(host, port): &(Host, u16)| Some(RData::SRV(SRV::new(0, 100, *port, self.name_of(key, host)?)));
        let data: Vec<_> = match (below, &entry.alias) {
            ([], Some(target)) => vec![RData::CNAME(CNAME(target.clone()))],
            ([], None) if kind == RecordType::SRV && !entry.hosts.is_empty() => {
                return Some(
                    entry.ports.iter().flat_map(|port| &port.targets).unique().filter_map(locate).collect(),
                );
            }
            ([], None) if entry.addresses_of("").next().is_some() => {
                entry.addresses_of("").map(RData::from).collect()
            }
            ([], None) => entry.hosts.iter().map(|(_, address)| *address).unique().map(RData::from).collect(),
            ([protocol], _) if entry.ports_of(protocol).next().is_some() => return Some(Vec::new()),
            ([host], _) => entry.addresses_of(host).map(RData::from).collect(),
            ([protocol, name], _) => {
                let port =
                    entry.ports_of(protocol).find(|port| name.strip_prefix('_') == Some(&port.name))?;
                port.targets.iter().filter_map(locate).collect()
            }
            _ => Vec::new(),
        };
        (!data.is_empty()).then_some(data)
    }

    fn pointers(&self, name: &Name) -> Vec<RData> {
        let whole = name.parse_arpa_name().ok().filter(|range| range.prefix_len() == range.max_prefix_len());
        let Some(address) = whole.map(|range| range.addr()) else { return Vec::new() };
        let from = (address, ObjectKey::default(), Host::default());
        let holders = self.reverse.range(from..).take_while(|(held, ..)| *held == address);
        holders.filter_map(|(_, key, host)| Some(RData::PTR(PTR(self.name_of(key, host)?)))).collect()
    }

    /// None if it would be too long.
    fn name_of(&self, service: &ObjectKey, host: &str) -> Option<Name> {
        let labels =
            [host, &service.name, &service.namespace, "svc"].into_iter().filter(|label| !label.is_empty());
        Name::from_labels(labels.map(str::as_bytes)).ok()?.append_domain(&self.domain).ok()
    }
}

impl Entry {
    /// If the Service has a cluster IP, only its endpoints with a hostname get names.
    fn of(service: &Service, slices: &[&EndpointSlice]) -> Self {
        if service.spec.type_.as_deref() == Some("ExternalName") {
            let alias = service.spec.external_name.as_deref().and_then(|target| absolute(target).ok());
            return Self { alias, ..Self::default() };
        }
        let cluster_ip = service::cluster_ip(service);
        let members = |slice: &EndpointSlice| -> Vec<(Host, IpAddr)> {
            let ready = slice.endpoints.iter().filter(|endpoint| service::is_ready(&endpoint.conditions));
            let named = ready.filter(|endpoint| cluster_ip.is_none() || endpoint.hostname.is_some());
            let addressed =
                named.filter_map(|it| Some((it.hostname.clone(), it.addresses.first()?.parse().ok()?)));
            addressed
                .map(|(hostname, address)| (hostname.unwrap_or_else(|| dashed(address)), address))
                .collect()
        };
        let members = slices.iter().map(|slice| (*slice, members(slice))).collect_vec();
        let port = |port: service::Port| {
            let serving = members
                .iter()
                .filter_map(|(slice, hosts)| Some((service::target_port(slice, &port)?, hosts)));
            let targets = match cluster_ip {
                Some(_) => [(Host::default(), port.number)].into(),
                None => serving
                    .flat_map(|(number, hosts)| hosts.iter().map(move |(host, _)| (host.clone(), number)))
                    .collect(),
            };
            Port { name: port.name.into(), protocol: port.protocol, targets }
        };
        let ports = service::ports(service).map(port).collect();
        let hosts = members
            .into_iter()
            .flat_map(|(_, hosts)| hosts)
            .chain(cluster_ip.map(|it| (Host::default(), it)));
        Self { alias: None, hosts: hosts.collect(), ports }
    }

    fn addresses_of(&self, host: &str) -> impl Iterator<Item = IpAddr> {
        let from = (Host::new(host), IpAddr::from([0; 4]));
        self.hosts.range(from..).take_while(move |(name, _)| name == host).map(|(_, address)| *address)
    }

    /// The ports that have a name and an endpoint, for the protocol that a label such as `_tcp` names.
    fn ports_of(&self, label: &str) -> impl Iterator<Item = &Port> {
        let protocol = match label {
            "_tcp" => Some(Protocol::Tcp),
            "_udp" => Some(Protocol::Udp),
            "_sctp" => Some(Protocol::Sctp),
            _ => None,
        };
        self.ports
            .iter()
            .filter(move |it| Some(it.protocol) == protocol && !it.name.is_empty() && !it.targets.is_empty())
    }
}

fn absolute(name: &str) -> anyhow::Result<Name> {
    Ok(Name::from_ascii(name)?.append_domain(&Name::root())?)
}

fn dashed(address: IpAddr) -> Host {
    address.to_string().replace(['.', ':'], "-").into()
}

fn undashed(label: &str) -> Option<IpAddr> {
    label.replace('-', ".").parse().or_else(|_| label.replace('-', ":").parse()).ok()
}
