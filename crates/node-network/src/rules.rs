//! The agent's nftables table, as a fixed base and a set of [`Item`]s, and the scripts that write it.
//!
//! A packet's destination is looked up in a map of frontends, which names the chain for frontends with that many
//! backends. That chain draws a random number, and looks the backend up in another map. So a packet costs the same
//! however many Services there are, and most changes touch only elements of maps.

mod item;
#[cfg(test)]
mod tests;

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt::Write,
    mem,
    net::Ipv4Addr,
};

use flyball_api::kinds::Protocol;
use ipnet::Ipv4Net;
use itertools::Itertools;

pub use self::item::Item;
use self::item::{Scope, Syntax, backend_map, keyword};
use crate::service_routes::Route;

pub const TABLE_NAME: &str = "flyball";
pub const TABLE: &str = "ip flyball";
/// Asks for a packet to be masqueraded. Network plugins leave this bit alone, since kube-proxy uses it too.
const MARK: u32 = 0x4000;

/// What the table's fixed base depends on.
#[derive(Clone, Copy)]
pub struct NodeSettings {
    pub node: Ipv4Addr,
    /// This node's pod range.
    pub pods: Ipv4Net,
    /// Whether the agent provides the pod network.
    pub is_builtin: bool,
    pub filters_bridges: bool,
}

pub struct Ruleset {
    settings: NodeSettings,
    /// Each item, with the number of routes that need it.
    items: BTreeMap<Item, u32>,
    /// Since the last script.
    added: BTreeSet<Item>,
    removed: BTreeSet<Item>,
}

/// Something that the kernel's table has now.
pub enum TableObject {
    Chain(u64),
    Set { handle: u64, name: String },
}

impl Ruleset {
    pub fn new(settings: NodeSettings) -> Self {
        Self { settings, items: BTreeMap::new(), added: BTreeSet::new(), removed: BTreeSet::new() }
    }

    pub fn replace_route(&mut self, old: Option<&Route>, new: Option<&Route>) {
        let pods = self.settings.pods;
        let items = |route: Option<&Route>| route.map(|route| Item::of(route, pods)).unwrap_or_default();
        self.replace_items(items(old), items(new));
    }

    pub fn replace_items(
        &mut self,
        old: impl IntoIterator<Item = Item>,
        new: impl IntoIterator<Item = Item>,
    ) {
        for item in new {
            let users = self.items.entry(item.clone()).or_default();
            *users += 1;
            if *users == 1 && !self.removed.remove(&item) {
                self.added.insert(item);
            }
        }
        for item in old {
            let Some(users) = self.items.get_mut(&item) else { continue };
            *users -= 1;
            if *users == 0 {
                self.items.remove(&item);
                if !self.added.remove(&item) {
                    self.removed.insert(item);
                }
            }
        }
    }

    /// What has changed since the last script.
    pub fn incremental_script(&mut self) -> String {
        let mut script = String::new();
        let (added, removed) = (mem::take(&mut self.added), mem::take(&mut self.removed));
        self.write(&mut script, Verb::Delete, removed.iter().rev());
        self.write(&mut script, Verb::Add, added.iter());
        script
    }

    /// Replaces what was `found`, except the sets that remember which client has which backend.
    pub fn full_script(&mut self, found: &[TableObject]) -> String {
        (self.added, self.removed) = Default::default();
        let affinity_sets = self.items.keys().take_while(|item| matches!(item, Item::AffinitySet(_)));
        let kept: BTreeSet<_> =
            affinity_sets.map(|item| item.syntax(self.settings.pods).name().to_owned()).collect();
        // Maps refer to chains, so they go first.
        let sets = found.iter().filter_map(|found| match found {
            TableObject::Set { handle, name } if !kept.contains(name) => {
                Some(format!("delete set {TABLE} handle {handle}\n"))
            }
            _ => None,
        });
        let chains = found.iter().filter_map(|found| match found {
            TableObject::Chain(handle) => Some(format!("delete chain {TABLE} handle {handle}\n")),
            TableObject::Set { .. } => None,
        });
        let mut script = format!("add table {TABLE}\nflush table {TABLE}\n");
        script.extend(sets.chain(chains));
        script += &base_table(self.settings);
        self.write(&mut script, Verb::Add, self.items.keys());
        script
    }

    fn write<'a>(&self, script: &mut String, verb: Verb, items: impl Iterator<Item = &'a Item>) {
        // The set that the open statement adds to or deletes from: nft is far quicker with one for many.
        let mut open: Option<String> = None;
        for syntax in items.map(|item| item.syntax(self.settings.pods)) {
            if open.take_if(|set| set != syntax.name()).is_some() {
                *script += " }\n";
            }
            let word = if verb == Verb::Add { "add" } else { "delete" };
            let written = match (syntax, verb) {
                (Syntax::Element { set, key, value }, _) => {
                    let start =
                        if open.is_some() { ",".into() } else { format!("{word} element {TABLE} {set} {{") };
                    let value = value.filter(|_| verb == Verb::Add).map(|value| format!(" : {value}"));
                    open = Some(set);
                    write!(script, "{start}\n  {key}{}", value.unwrap_or_default())
                }
                (Syntax::Set { name, form }, Verb::Add) => {
                    writeln!(script, "add set {TABLE} {name} {{ {form}; }}")
                }
                (Syntax::Set { name, .. }, Verb::Delete) => writeln!(script, "delete set {TABLE} {name}"),
                (Syntax::Chain { name, rules }, Verb::Add) => {
                    let rules = rules.iter().map(|rule| format!("add rule {TABLE} {name} {rule}\n")).join("");
                    write!(script, "add chain {TABLE} {name}\n{rules}")
                }
                (Syntax::Chain { name, .. }, Verb::Delete) => writeln!(script, "delete chain {TABLE} {name}"),
            };
            written.expect("a String takes any text");
        }
        if open.is_some() {
            *script += " }\n";
        }
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Verb {
    Add,
    Delete,
}

fn base_table(NodeSettings { node, pods, is_builtin, filters_bridges }: NodeSettings) -> String {
    // nft 1.0 cannot read back a map that is declared for several protocols at once.
    let scopes = [Scope::Any, Scope::Local].into_iter().cartesian_product([
        Protocol::Tcp,
        Protocol::Udp,
        Protocol::Sctp,
    ]);
    let backend_maps = scopes.map(|(scope, protocol)| {
        let (name, address) =
            (backend_map(scope, protocol), format!("ip daddr . {} dport", keyword(protocol)));
        format!("map {name} {{ typeof {address} . numgen random mod 2 : {address}; }}")
    });
    let backend_maps = backend_maps.format("\n  ");
    let only_if = |holds, rule| if holds { rule } else { String::new() };
    // The reply would cross the bridge unseen, and so keep the backend's address.
    let neighbours = only_if(
        is_builtin && !filters_bridges,
        format!("ct status dnat ip saddr {pods} ip daddr {pods} masquerade"),
    );
    let outbound = only_if(
        is_builtin,
        format!(
            "ip saddr {pods} ip daddr != {{ {pods}, 224.0.0.0/3 }} ip daddr != @pods masquerade fully-random"
        ),
    );
    let (frontend, unmarked) = ("ip daddr . meta l4proto . th dport", !MARK);
    format!(
        "table {TABLE} {{
  map guards {{ type ipv4_addr . inet_proto . inet_service : verdict; }}
  map any-fronts {{ type ipv4_addr . inet_proto . inet_service : verdict; }}
  map local-fronts {{ type ipv4_addr . inet_proto . inet_service : verdict; }}
  {backend_maps}
  set reserved {{ type ipv4_addr; }}
  set hairpins {{ type ipv4_addr . ipv4_addr; }}
  set pods {{ type ipv4_addr; flags interval; }}
  chain refuse {{
    meta l4proto tcp reject with tcp reset
    reject
  }}
  chain services {{
    {frontend} vmap @guards
    ip saddr != {pods} fib saddr type != local {frontend} vmap @local-fronts
    {frontend} vmap @any-fronts
    ip daddr @reserved meta l4proto {{ tcp, udp, sctp }} goto refuse
  }}
  chain marked {{
    meta mark set meta mark & {unmarked:#x}
    ip daddr {node} snat to {node}
    masquerade fully-random
  }}
  chain prerouting {{
    type nat hook prerouting priority -100
    jump services
  }}
  chain output {{
    type nat hook output priority -100
    jump services
  }}
  chain postrouting {{
    type nat hook postrouting priority 100
    meta mark & {MARK:#x} != 0 goto marked
    ct status dnat ip saddr . ip daddr @hairpins masquerade
    {neighbours}
    {outbound}
  }}
}}
"
    )
}
