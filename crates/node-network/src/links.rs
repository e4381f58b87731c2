//! The node's interfaces, routes and addresses. What the agent adds is marked as its own, and it changes nothing
//! else.

use std::{
    collections::{BTreeMap, BTreeSet},
    future,
    net::Ipv4Addr,
    time::Duration,
};

use anyhow::{Context, bail};
use futures::TryStreamExt;
use ipnet::Ipv4Net;
use rtnetlink::{
    Handle, RouteMessageBuilder,
    packet_route::{
        address::{AddressAttribute, AddressMessage, CacheInfo},
        link::LinkAttribute,
        route::{RouteAddress, RouteAttribute, RouteMessage, RouteProtocol},
    },
};
use tokio_util::task::AbortOnDropHandle;

use crate::arp::Mac;

/// A number that no routing daemon has registered.
const ROUTE_PROTOCOL: RouteProtocol = RouteProtocol::Other(70);
const ADDRESS_LABEL: &str = "flyball";

/// Each range, with the node that it is reached through.
pub type PodRoutes = BTreeMap<Ipv4Net, Ipv4Addr>;

pub struct Links {
    kernel: Handle,
    _connection: AbortOnDropHandle<()>,
}

/// The interface that has the node's address.
pub struct Uplink {
    pub index: u32,
    pub mtu: u32,
    /// A tunnel has none.
    pub mac: Option<Mac>,
}

impl Links {
    pub fn open() -> anyhow::Result<Self> {
        let (connection, kernel, _) = rtnetlink::new_connection().context("cannot open a netlink socket")?;
        Ok(Self { kernel, _connection: AbortOnDropHandle::new(tokio::spawn(connection)) })
    }

    pub async fn uplink_with(&self, address: Ipv4Addr) -> anyhow::Result<Uplink> {
        let found = self.addresses().await?.into_iter().find(|it| local(it) == Some(address));
        let index =
            found.with_context(|| format!("no interface has the node's address {address}"))?.header.index;
        let link = self.kernel.link().get().match_index(index).execute().try_next().await?;
        let mut uplink = Uplink { index, mtu: 0, mac: None };
        for attribute in link.into_iter().flat_map(|link| link.attributes) {
            match attribute {
                // That of the loopback interface is more than a veth pair takes.
                LinkAttribute::Mtu(mtu) => uplink.mtu = mtu.min(u16::MAX.into()),
                LinkAttribute::Address(mac) => uplink.mac = mac.try_into().ok(),
                _ => {}
            }
        }
        Ok(uplink)
    }

    /// It is no error if there is no such interface.
    pub async fn remove(&self, name: &str) -> anyhow::Result<()> {
        if let Ok(Some(link)) = self.kernel.link().get().match_name(name).execute().try_next().await {
            let removed = self.kernel.link().del(link.header.index).execute().await;
            removed.with_context(|| format!("cannot remove the interface {name}"))?;
        }
        Ok(())
    }

    /// A route that cannot be added does not hold up the others.
    pub async fn set_routes(&self, wanted: &PodRoutes) -> anyhow::Result<()> {
        let all = self.kernel.route().get(RouteMessageBuilder::<Ipv4Addr>::new().build()).execute();
        let ours = all.try_filter(|route| future::ready(route.header.protocol == ROUTE_PROTOCOL));
        let mut missing = wanted.clone();
        for route in ours.try_collect::<Vec<_>>().await.context("cannot list the routes")? {
            match destination_and_gateway(&route).filter(|(range, via)| wanted.get(range) == Some(via)) {
                Some((range, _)) => drop(missing.remove(&range)),
                None => self.kernel.route().del(route).execute().await.context("cannot remove a route")?,
            }
        }
        let mut outcome = Ok(());
        for (range, via) in missing {
            let route = RouteMessageBuilder::<Ipv4Addr>::new().protocol(ROUTE_PROTOCOL).gateway(via);
            let route = route.destination_prefix(range.addr(), range.prefix_len()).build();
            let added = self.kernel.route().add(route).execute().await;
            outcome = outcome.and(added.with_context(|| {
                format!("cannot route {range} through {via}, which has to be on one of this node's subnets")
            }));
        }
        outcome
    }

    /// Adds a virtual address or renews it. The kernel removes it once `lifetime` has passed.
    pub async fn hold(&self, uplink: &Uplink, address: Ipv4Addr, lifetime: Duration) -> anyhow::Result<()> {
        if self.addresses().await?.iter().any(|it| local(it) == Some(address) && !is_ours(it)) {
            bail!("{address} is an address of this machine's own");
        }
        let mut expiry = CacheInfo::default();
        expiry.ifa_valid = lifetime.as_secs().try_into()?;
        expiry.ifa_preferred = expiry.ifa_valid;
        let mut request = self.kernel.address().add(uplink.index, address.into(), 32).replace();
        request.message_mut().attributes = vec![
            AddressAttribute::Local(address.into()),
            AddressAttribute::Label(ADDRESS_LABEL.into()),
            AddressAttribute::CacheInfo(expiry),
        ];
        request.execute().await.with_context(|| format!("cannot add the address {address}"))
    }

    /// Returns the virtual addresses that the node still holds.
    pub async fn release_all_but(
        &self,
        keep: impl Fn(Ipv4Addr) -> bool,
    ) -> anyhow::Result<BTreeSet<Ipv4Addr>> {
        let mut kept = BTreeSet::new();
        for held in self.addresses().await?.into_iter().filter(is_ours) {
            match local(&held).filter(|address| keep(*address)) {
                Some(address) => drop(kept.insert(address)),
                None => {
                    self.kernel.address().del(held).execute().await.context("cannot remove an address")?
                }
            }
        }
        Ok(kept)
    }

    async fn addresses(&self) -> anyhow::Result<Vec<AddressMessage>> {
        self.kernel.address().get().execute().try_collect().await.context("cannot list the addresses")
    }
}

fn local(address: &AddressMessage) -> Option<Ipv4Addr> {
    address.attributes.iter().find_map(|attribute| match attribute {
        AddressAttribute::Local(std::net::IpAddr::V4(address)) => Some(*address),
        _ => None,
    })
}

fn is_ours(address: &AddressMessage) -> bool {
    address.attributes.iter().any(|it| matches!(it, AddressAttribute::Label(label) if label == ADDRESS_LABEL))
}

fn destination_and_gateway(route: &RouteMessage) -> Option<(Ipv4Net, Ipv4Addr)> {
    let (mut destination, mut gateway) = (None, None);
    for attribute in &route.attributes {
        match attribute {
            RouteAttribute::Destination(RouteAddress::Inet(address)) => destination = Some(*address),
            RouteAttribute::Gateway(RouteAddress::Inet(address)) => gateway = Some(*address),
            _ => {}
        }
    }
    Ipv4Net::new(destination?, route.header.destination_prefix_length).ok().zip(gateway)
}
