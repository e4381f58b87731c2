//! `flyball.v1.Elections`.

use std::sync::Arc;

use flyball_api::ApiError;
use futures::{StreamExt, future::ready};

use super::Handle;
use crate::{
    Api, User,
    edge::{
        reply::Reply,
        request::{Operation, no_such_method},
    },
};

pub struct Elections {
    pub api: Api,
}

#[tonic::async_trait]
impl Handle for Elections {
    async fn handle(&self, user: Arc<User>, operation: Operation) -> Result<Reply, ApiError> {
        let Operation::Campaign(candidacy, messages) = operation else { return Err(no_such_method()) };
        let heartbeats = messages.take_while(|message| ready(message.is_ok())).map(drop).boxed();
        Ok(Reply::Terms(self.api.campaign(&user, candidacy, heartbeats).await?))
    }
}
