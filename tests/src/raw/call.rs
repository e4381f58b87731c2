//! The same request in either protocol. The messages of the gRPC API say what is asked for.

use bytes::{BufMut, Bytes};
use flyball_api::proto::{
    CreateRequest, DeleteRequest, GetRequest, ListRequest, PatchRequest, Selection, Target, WatchRequest,
    WriteOptions, patch_request,
};
use http::Method;
use serde_json::Value;

const JSON: &str = "application/json";
const TABLE: &str = "application/json;as=Table;v=v1;g=meta.k8s.io";
const FIELD_MANAGER: &str = "raw";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Protocol {
    Http,
    Grpc,
}

#[derive(Clone)]
pub struct Call {
    pub method: Method,
    pub path: String,
    pub content_type: &'static str,
    pub accept: &'static str,
    pub body: Bytes,
}

impl Call {
    pub fn http_get(path: impl Into<String>) -> Self {
        Self { method: Method::GET, path: path.into(), content_type: JSON, accept: JSON, body: Bytes::new() }
    }

    pub fn grpc(method: &str, message: &impl prost::Message) -> Self {
        let mut body = vec![0];
        body.put_u32(message.encoded_len() as u32);
        body.extend(message.encode_to_vec());
        let (path, grpc) = (format!("/flyball.v1.Objects/{method}"), "application/grpc");
        Self { method: Method::POST, path, content_type: grpc, accept: grpc, body: body.into() }
    }
}

impl Protocol {
    pub const BOTH: [Self; 2] = [Self::Http, Self::Grpc];

    pub fn get(self, target: Target) -> Call {
        match self {
            Self::Http => Call::http_get(path_of(&target)),
            Self::Grpc => Call::grpc("Get", &GetRequest { target: Some(target), ..Default::default() }),
        }
    }

    pub fn list(self, selection: Selection) -> Call {
        self.list_with(ListRequest { selection: Some(selection), ..Default::default() })
    }

    pub fn table(self, selection: Selection) -> Call {
        self.list_with(ListRequest { selection: Some(selection), as_table: true, ..Default::default() })
    }

    pub fn list_with(self, request: ListRequest) -> Call {
        match self {
            Self::Http => {
                let query = [("limit", request.limit.to_string()), ("continue", request.continue_token)];
                let call = Call::http_get(path_and_query(request.selection.unwrap_or_default(), query));
                Call { accept: if request.as_table { TABLE } else { JSON }, ..call }
            }
            Self::Grpc => Call::grpc("List", &request),
        }
    }

    /// From zero, it opens with every object.
    pub fn watch(self, selection: Selection, resume_after: u64) -> Call {
        match self {
            Self::Http => {
                let query = [("watch", "true".into()), ("resourceVersion", resume_after.to_string())];
                Call::http_get(path_and_query(selection, query))
            }
            Self::Grpc => {
                let selections = vec![selection];
                Call::grpc("Watch", &WatchRequest { selections, resume_after, ..Default::default() })
            }
        }
    }

    /// A target without a name leaves the name to `object`.
    pub fn create(self, mut target: Target, mut object: Value) -> Call {
        if !target.name.is_empty() {
            object["metadata"]["name"] = std::mem::take(&mut target.name).into();
        }
        let json = object.to_string();
        match self {
            Self::Http => {
                Call { method: Method::POST, body: json.into(), ..Call::http_get(path_of(&target)) }
            }
            Self::Grpc => Call::grpc("Create", &CreateRequest { target: Some(target), json, options: None }),
        }
    }

    pub fn merge(self, target: Target, patch: &Value) -> Call {
        self.patch(target, patch, patch_request::Type::Merge, "application/merge-patch+json")
    }

    pub fn apply(self, target: Target, object: &Value) -> Call {
        self.patch(target, object, patch_request::Type::Apply, "application/apply-patch+yaml")
    }

    pub fn delete(self, target: Target) -> Call {
        match self {
            Self::Http => Call { method: Method::DELETE, ..Call::http_get(path_of(&target)) },
            Self::Grpc => Call::grpc("Delete", &DeleteRequest { target: Some(target), ..Default::default() }),
        }
    }

    fn patch(
        self,
        target: Target,
        patch: &Value,
        how: patch_request::Type,
        content_type: &'static str,
    ) -> Call {
        let json = patch.to_string();
        match self {
            Self::Http => {
                let path = format!("{}?fieldManager={FIELD_MANAGER}", path_of(&target));
                Call { method: Method::PATCH, content_type, body: json.into(), ..Call::http_get(path) }
            }
            Self::Grpc => {
                let options =
                    Some(WriteOptions { field_manager: FIELD_MANAGER.into(), ..Default::default() });
                let request =
                    PatchRequest { target: Some(target), r#type: how.into(), json, force: false, options };
                Call::grpc("Patch", &request)
            }
        }
    }
}

/// `resource` is such as `pods` or `leases.coordination.k8s.io`, and is served in version `v1`.
pub fn target(resource: &str, namespace: &str, name: &str) -> Target {
    Target { resource: resource.into(), namespace: namespace.into(), name: name.into(), ..Default::default() }
}

pub fn selection(resource: &str, namespace: &str) -> Selection {
    Selection { resource: resource.into(), namespace: namespace.into(), ..Default::default() }
}

fn path_of(Target { resource, namespace, name, subresource, .. }: &Target) -> String {
    let (group, plural) = match resource.split_once('.') {
        Some((plural, group)) => (format!("/apis/{group}/v1"), plural),
        None => ("/api/v1".into(), resource.as_str()),
    };
    let scope = if namespace.is_empty() { "" } else { "namespaces" };
    let parts = [group.as_str(), scope, namespace, plural, name, subresource];
    Vec::from_iter(parts.into_iter().filter(|part| !part.is_empty())).join("/")
}

fn path_and_query(selection: Selection, options: [(&str, String); 2]) -> String {
    let Selection { resource, namespace, label_selector, field_selector, .. } = selection;
    let mut query = vec![("labelSelector", label_selector), ("fieldSelector", field_selector)];
    query.extend(options);
    let query = serde_urlencoded::to_string(query).unwrap();
    format!("{}?{query}", path_of(&target(&resource, &namespace, "")))
}
