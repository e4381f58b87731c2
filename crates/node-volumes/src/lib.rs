//! Pods' volumes, on any runtime. [`VolumeManager`] is the node's part: CSI drivers, the folders of `local`
//! volumes, and the release of what pods leave behind. [`PodVolumes`] prepares one pod's volumes and keeps them
//! current, and gives each container its mounts.

pub mod csi;
mod csi_volume;
mod local;
mod mounting;
mod nesting;
mod payload;
mod pod_volumes;
mod projection;
mod refresh;
mod release;
mod storage;
mod tokens;
mod use_record;

use std::{future, sync::Arc, time::Duration};

use flyball_api::{SmolStr, kinds::Node};
use flyball_node::{client::NodeClient, clock::Now};
use flyball_runtime::Machine;
use futures::future::OptionFuture;
use tokio::{sync::watch, time::sleep};

use self::csi::Csi;
pub use self::pod_volumes::{PodVolumes, VolumeEvent};

/// After a jump of the clock, a token may be invalid for this long.
const CLOCK_CHECK_PERIOD: Duration = Duration::from_secs(5);

pub struct VolumeManager {
    client: Arc<NodeClient>,
    machine: Machine,
    /// Unset if the node takes no CSI drivers.
    csi: Option<Arc<Csi>>,
    /// Signals that the clock was set or the machine was suspended. Tokens expire by the time of day, so pods
    /// then renew theirs.
    clock_jumps: watch::Sender<()>,
}

impl VolumeManager {
    pub fn new(client: Arc<NodeClient>, machine: Machine, csi: Option<Arc<Csi>>) -> Self {
        Self { client, machine, csi, clock_jumps: watch::Sender::default() }
    }

    /// Runs until it is dropped. `node` follows the Node called `name`.
    pub async fn run(&self, name: SmolStr, node: watch::Receiver<Option<Arc<Node>>>) {
        let csi = OptionFuture::from(self.csi.as_ref().map(|csi| csi.run(&self.client, node)));
        let clock = signal_jumps(|| Now::read(&self.client.clock), &self.clock_jumps);
        tokio::join!(self.manage_local_folders(name), csi, clock);
    }

    /// Ends when, from now on, a CSI driver registers or a volume is attached.
    fn csi_progress(&self) -> impl Future<Output = ()> + use<> {
        let progress = self.csi.as_ref().map(|csi| csi.progress());
        async move {
            match progress {
                Some(mut progress) => _ = progress.changed().await,
                None => future::pending().await,
            }
        }
    }
}

async fn signal_jumps(now: impl Fn() -> Now, jumps: &watch::Sender<()>) {
    // Measured from the last signal, so that small steps add up.
    let mut baseline = now();
    loop {
        sleep(CLOCK_CHECK_PERIOD).await;
        if now().has_jumped_since(baseline) {
            baseline = now();
            jumps.send_replace(());
        }
    }
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use flyball_control_loop::Clock;
    use jiff::{SignedDuration, Timestamp};
    use tokio::time::timeout;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_jump_of_the_clock_is_signalled_once() {
        let (clock, offset) = (Clock::starting_at(Timestamp::UNIX_EPOCH), Cell::new(0));
        let now = || Now { time: clock.now() + SignedDuration::from_secs(offset.get()), ..Now::read(&clock) };
        let (jumps, mut signals) = watch::channel(());
        let check = async {
            for (step, is_signalled) in [(0, false), (3600, true), (0, false), (-6, false), (-6, true)] {
                offset.set(offset.get() + step);
                assert_eq!(
                    timeout(CLOCK_CHECK_PERIOD * 2, signals.changed()).await.is_ok(),
                    is_signalled,
                    "{step}"
                );
            }
        };
        tokio::select! {
            biased;
            () = signal_jumps(now, &jumps) => unreachable!(),
            () = check => {}
        }
    }
}
