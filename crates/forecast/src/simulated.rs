//! What a real cluster has around its control plane, in a form that does what it is asked at once.

mod nodes;
mod provisioners;

pub use self::{
    nodes::{ADMITTED, Agents},
    provisioners::Provisioners,
};
