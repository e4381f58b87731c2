//! `flyball.v1.Nodes`: the agents' end of the [`Tunnel`].

use std::sync::Arc;

use flyball_api::ApiError;
use futures::{StreamExt, stream};
use prost::Message;
use tokio_util::sync::CancellationToken;

use super::Handle;
use crate::{
    User,
    edge::{
        reply::{Reply, stream_ended},
        request::{Operation, no_such_method},
        tunnel::Tunnel,
    },
};

pub struct Nodes {
    pub tunnel: Arc<Tunnel>,
    pub stopping: CancellationToken,
}

#[tonic::async_trait]
impl Handle for Nodes {
    async fn handle(&self, _: Arc<User>, operation: Operation) -> Result<Reply, ApiError> {
        Ok(Reply::Messages(match operation {
            Operation::Attend(nodes) => {
                let calls = self.tunnel.attend(&nodes).take_until(self.stopping.clone().cancelled_owned());
                calls.map(|call| Ok(call.encode_to_vec())).chain(stream::iter([Err(stream_ended())])).boxed()
            }
            Operation::Answer(first, rest) => {
                self.tunnel.answer(first, rest)?.map(|frame| Ok(frame.encode_to_vec())).boxed()
            }
            _ => return Err(no_such_method()),
        }))
    }
}
