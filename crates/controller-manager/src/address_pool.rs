//! Allocates equal blocks of an address range. Only the objects record who holds a block, so a block is free as
//! soon as its holder is gone, whether or not a controller saw it go.

use std::{collections::BTreeMap, net::Ipv4Addr};

use flyball_api::ObjectKey;
use ipnet::Ipv4Net;

#[derive(Clone)]
pub struct AddressPool {
    range: Ipv4Net,
    block_prefix: u8,
    /// The search continues from the last block, so it is short, and a freed block is not reused at once.
    next: u64,
    /// Blocks that plans have assigned, and that the snapshot does not show yet.
    reserved: BTreeMap<Ipv4Net, ObjectKey>,
}

impl AddressPool {
    pub fn new(range: Ipv4Net, block_prefix: u8) -> Self {
        Self {
            range: range.trunc(),
            block_prefix: block_prefix.max(range.prefix_len()),
            next: 0,
            reserved: BTreeMap::new(),
        }
    }

    pub fn range(&self) -> Ipv4Net {
        self.range
    }

    pub fn reserve_any(&mut self, to: &ObjectKey, is_free: impl Fn(Ipv4Net) -> bool) -> Option<Ipv4Net> {
        let blocks = 1_u64 << (self.block_prefix - self.range.prefix_len());
        (0..blocks).find_map(|_| {
            let offset = (self.next % blocks) << (32 - self.block_prefix);
            let start = Ipv4Addr::from_bits(self.range.network().to_bits() + offset as u32);
            let block = Ipv4Net::new(start, self.block_prefix).ok()?;
            self.next += 1;
            (is_free(block) && self.reserve(to, block)).then_some(block)
        })
    }

    /// False if the block is reserved for another holder.
    pub fn reserve(&mut self, to: &ObjectKey, block: Ipv4Net) -> bool {
        self.reserved.entry(block).or_insert_with(|| to.clone()) == to
    }

    /// Ends the reservations of `holder`, and says whether there were any.
    pub fn release(&mut self, holder: &ObjectKey) -> bool {
        self.reserved.extract_if(.., |_, reserved_for| reserved_for == holder).count() > 0
    }
}
