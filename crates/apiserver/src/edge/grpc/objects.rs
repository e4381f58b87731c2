//! `flyball.v1.Objects`.

use std::sync::Arc;

use flyball_api::{
    ApiError, ResourceId, Revision, document,
    proto::{self, objects_server::Objects},
};
use futures::TryStreamExt;
use tokio::sync::SemaphorePermit;
use tonic::{Request, Response, Status};

use super::{Replies, Service, batch, endless, messages, open};
use crate::{
    Answer, Body, ListOptions, PatchType, Progress, Served, Target, User, WatchStart, WriteOptions, Written,
    access::sealed,
    edge::{
        metrics,
        table::{Include, Table},
    },
};

/// With the object that crosses it, a page stays near the 4 MiB that gRPC clients take by default.
const PAGE_BYTES: usize = 2 * 1024 * 1024;

type Reply<T> = Result<Response<T>, Status>;

#[tonic::async_trait]
impl Objects for Service {
    type WatchStream = Replies<proto::WatchResponse>;
    type BatchStream = Replies<proto::BatchResponse>;

    async fn discover(&self, request: Request<proto::DiscoverRequest>) -> Reply<proto::DiscoverResponse> {
        let (user, _) = open(request);
        self.0.access.authorize_path(self.0.api.cache(), &user, "get", "/apis")?;
        Ok(Response::new(proto::DiscoverResponse { resources: messages::served(&self.0.api.registry()) }))
    }

    async fn get(&self, request: Request<proto::GetRequest>) -> Reply<proto::Object> {
        let (user, request) = open(request);
        let target = messages::target(request.target)?;
        let _seat = self.0.limits.seat(&target.resource)?;
        let answer = match metrics::find(&target.resource, &target.version) {
            Some(measured) => Answer::Document(self.0.measure_one(&user, measured, &target).await?),
            None => self.0.api.get(&user, &target, Revision::ZERO).await?,
        };
        let mut reply =
            messages::answer(&target.resource, &answer, messages::detail(false, request.with_managed_fields));
        if let (true, Answer::Object(object)) = (request.as_table, &answer) {
            reply.json = self.table(object.served()).of_one(object).to_string();
        }
        Ok(Response::new(reply))
    }

    async fn list(&self, request: Request<proto::ListRequest>) -> Reply<proto::ListResponse> {
        let (user, request) = open(request);
        let mut selection = messages::selection(request.selection)?;
        let _seat = self.0.limits.seat(&selection.resource)?;
        if let Some(measured) = metrics::find(&selection.resource, &selection.version) {
            let items = self.0.measure(&user, measured, &selection).await?;
            let objects = items.iter().map(|item| messages::document(&selection.resource, item)).collect();
            return Ok(Response::new(proto::ListResponse { objects, ..Default::default() }));
        }
        // Cells show more than metadata, so they need the right to more.
        selection.metadata_only &= !request.as_table;
        let options = ListOptions {
            limit: request.limit as usize,
            limit_bytes: PAGE_BYTES,
            continue_token: request.continue_token,
            ..ListOptions::default()
        };
        let page = self.0.api.list(&user, &selection, &options).await?;
        let mut reply = proto::ListResponse { revision: page.revision.0, ..Default::default() };
        if request.as_table {
            let table = self.table(self.0.api.registry().find(&selection.resource, &selection.version)?);
            reply.table = table.of(page.revision, &page.objects).to_string();
        } else {
            let detail = messages::detail(selection.metadata_only, request.with_managed_fields);
            reply.objects = page.objects.iter().map(|object| messages::object(object, detail)).collect();
        }
        Ok(Response::new(proto::ListResponse { continue_token: page.continue_token, ..reply }))
    }

    async fn watch(&self, request: Request<proto::WatchRequest>) -> Reply<Self::WatchStream> {
        let (user, request) = open(request);
        let selections = request.selections.into_iter().map(Some).map(messages::selection);
        let start = match request.resume_after {
            0 => WatchStart::Snapshot { not_older_than: Revision(request.not_older_than) },
            revision => WatchStart::After(Revision(revision)),
        };
        let progress = if request.report_progress { Progress::Always } else { Progress::Bookmarks };
        let batches = self.0.watch(user, selections.collect::<Result<_, _>>()?, start, progress).await?;
        let replies = batches.map_ok(move |batch| messages::batch(&batch, request.with_managed_fields));
        Ok(Response::new(endless(replies)))
    }

    async fn create(&self, request: Request<proto::CreateRequest>) -> Reply<proto::WriteResponse> {
        let (user, request) = open(request);
        let (write, target, options) = self.begin(&user, request.target, request.options)?;
        write.reply(self.0.api.create(&user, target, body(&request.json)?, options).await?)
    }

    async fn replace(&self, request: Request<proto::ReplaceRequest>) -> Reply<proto::WriteResponse> {
        let (user, request) = open(request);
        let (write, target, options) = self.begin(&user, request.target, request.options)?;
        write.reply(self.0.api.replace(&user, target, body(&request.json)?, options).await?)
    }

    async fn patch(&self, request: Request<proto::PatchRequest>) -> Reply<proto::WriteResponse> {
        use proto::patch_request::Type;
        let (user, request) = open(request);
        let (write, target, options) = self.begin(&user, request.target, request.options)?;
        let patch_type = match Type::try_from(request.r#type).map_err(ApiError::bad_request)? {
            Type::Merge => PatchType::Merge,
            Type::Strategic => PatchType::Strategic,
            Type::Json => PatchType::Json,
            Type::Apply => PatchType::Apply { force: request.force },
        };
        let patch = body(&request.json)?;
        if write.is_sealed {
            sealed::check_patch(&target, &patch.value)?;
        }
        write.reply(self.0.api.patch(&user, target, patch_type, patch, options).await?)
    }

    async fn delete(&self, request: Request<proto::DeleteRequest>) -> Reply<proto::WriteResponse> {
        let (user, request) = open(request);
        let (write, target, options) = self.begin(&user, request.target, request.options)?;
        write.reply(self.0.api.delete(&user, target, messages::deletion(request.deletion)?, options).await?)
    }

    async fn delete_collection(
        &self,
        request: Request<proto::DeleteCollectionRequest>,
    ) -> Reply<proto::WriteResponse> {
        let (user, request) = open(request);
        let selection = messages::selection(request.selection)?;
        let _seat = self.0.limits.seat(&selection.resource)?;
        let (deletion, options) =
            (messages::deletion(request.deletion)?, request.options.unwrap_or_default());
        let deleted = self.0.api.delete_collection(&user, &selection, deletion, options.into()).await?;
        Ok(Response::new(proto::WriteResponse { revision: deleted.revision.0, ..Default::default() }))
    }

    async fn batch(&self, request: Request<proto::BatchRequest>) -> Reply<Self::BatchStream> {
        let (user, request) = open(request);
        Ok(Response::new(batch::perform(self, &user, request)?))
    }

    async fn history(&self, request: Request<proto::HistoryRequest>) -> Reply<proto::HistoryResponse> {
        let (user, request) = open(request);
        let _seat = self.0.limits.seat(&request.resource.as_str().into())?;
        Ok(Response::new(self.0.api.history(&user, &request)?))
    }

    async fn undo(&self, request: Request<proto::UndoRequest>) -> Reply<proto::UndoResponse> {
        let (user, request) = open(request);
        let target = messages::target(request.target)?;
        let _seat = self.0.limits.seat(&target.resource)?;
        let id = Some(Revision(request.id)).filter(|id| !id.is_zero());
        Ok(Response::new(self.0.api.undo(&user, target, id, request.dry_run).await?))
    }
}

impl Service {
    fn begin(
        &self,
        user: &User,
        target: Option<proto::Target>,
        options: Option<proto::WriteOptions>,
    ) -> Result<(Write<'_>, Target, WriteOptions), ApiError> {
        let (target, options) = (messages::target(target)?, options.unwrap_or_default());
        let write = Write {
            _seat: self.0.limits.seat(&target.resource)?,
            resource: target.resource.clone(),
            is_quiet: options.quiet,
            is_sealed: sealed::applies(user, &target.resource),
        };
        Ok((write, target, options.into()))
    }

    fn table(&self, served: &Arc<Served>) -> Table {
        Table::new(served.clone(), Include::Metadata, self.0.api.now())
    }
}

/// A write that is under way.
struct Write<'a> {
    _seat: Option<SemaphorePermit<'a>>,
    resource: ResourceId,
    is_quiet: bool,
    is_sealed: bool,
}

impl Write<'_> {
    fn reply(self, written: Written) -> Reply<proto::WriteResponse> {
        let detail = messages::detail(self.is_sealed, false);
        Ok(Response::new(proto::WriteResponse {
            revision: written.revision.0,
            object: (!self.is_quiet).then(|| messages::answer(&self.resource, &written.answer, detail)),
            warnings: written.warnings,
        }))
    }
}

fn body(json: &str) -> Result<Body, ApiError> {
    Ok(document::read_json(json.as_bytes())?.into())
}
