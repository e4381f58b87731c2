//! The issuers of tokens: an OIDC provider, which these tests play over HTTPS on loopback, and the cluster's own.

use std::{io::Write, sync::Arc};

use axum::{Router, routing::get};
use base64::prelude::{BASE64_URL_SAFE_NO_PAD as BASE64, Engine};
use clap::Parser;
use futures::{FutureExt, StreamExt};
use jsonwebtoken::{Algorithm, EncodingKey, Header};
use parking_lot::Mutex;
use rcgen::KeyPair;
use tempfile::NamedTempFile;
use tokio::{net::TcpListener, sync::RwLock};

use super::*;
use crate::{
    TokenConfig,
    access::{Issuer, OidcOptions},
    edge::tests::{CONFIGMAPS, named},
    json::text,
    revocation::Subject,
    tests::https,
};

#[derive(Parser)]
struct Flags {
    #[command(flatten)]
    issuer: Issuer,
    #[command(flatten)]
    oidc: OidcOptions,
}

fn configure(flags: &str) -> anyhow::Result<TokenConfig> {
    let flags = Flags::try_parse_from(["server"].into_iter().chain(flags.split_whitespace()))?;
    TokenConfig::new(flags.issuer, flags.oidc)
}

async fn start(flags: &str) -> Cluster {
    let (key, tokens) = (crate::new_key().unwrap(), configure(flags).unwrap());
    Cluster::start_with_tokens(Arc::default(), Default::default(), key, tokens).await
}

struct Provider {
    url: String,
    authority: NamedTempFile,
    key: KeyPair,
    /// It answers no request for its keys while this is locked for writing.
    published: Arc<RwLock<Value>>,
    /// What its discovery document calls it.
    name: Arc<Mutex<String>>,
}

impl Provider {
    async fn start() -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let url = format!("https://{}", listener.local_addr().unwrap());
        let (published, name) = (Arc::<RwLock<Value>>::default(), Arc::new(Mutex::new(url.clone())));
        let (keys, own_name, keys_url) = (published.clone(), name.clone(), format!("{url}/keys"));
        let configuration =
            async move || json!({"issuer": *own_name.lock(), "jwks_uri": keys_url}).to_string();
        let routes = Router::new()
            .route("/.well-known/openid-configuration", get(configuration))
            .route("/keys", get(async move || keys.read().await.to_string()));
        let mut authority = NamedTempFile::new().unwrap();
        authority.write_all(https::serve(listener, routes).as_bytes()).unwrap();
        let mut provider = Self { url, authority, key: crate::new_key().unwrap(), published, name };
        provider.rotate().await;
        provider
    }

    async fn rotate(&mut self) {
        self.key = crate::new_key().unwrap();
        let (x, y) = self.key.public_key_raw()[1..].split_at(32);
        let key =
            json!({"kty": "EC", "crv": "P-256", "kid": "k", "x": BASE64.encode(x), "y": BASE64.encode(y)});
        let shared = json!({"kty": "oct", "kid": "k", "k": BASE64.encode("shared")});
        *self.published.write().await = json!({"keys": [{"kty": "unknown"}, shared, key]});
    }

    async fn cluster(&self, flags: &str) -> Cluster {
        let (url, authority) = (&self.url, self.authority.path().display());
        start(&format!(
            "--oidc-issuer-url {url} --oidc-client-id kube --oidc-ca-file {authority} --oidc-signing-algs ES256 {flags}"
        ))
        .await
    }

    /// Those of a good token for ada, with `changes`.
    fn claims(&self, cluster: &Cluster, changes: Value) -> Value {
        let now = cluster.server.api().now().as_second();
        let mut claims = json!({"iss": self.url, "aud": "kube", "sub": "ada", "iat": now, "exp": now + 3600});
        claims.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
        claims
    }

    fn token(&self, cluster: &Cluster, changes: Value) -> String {
        let header = Header { kid: Some("k".into()), ..Header::new(Algorithm::ES256) };
        let key = EncodingKey::from_ec_der(self.key.serialized_der());
        jsonwebtoken::encode(&header, &self.claims(cluster, changes), &key).unwrap()
    }

    fn user(&self, cluster: &Cluster, changes: Value) -> Caller {
        cluster.bearer(&self.token(cluster, changes))
    }
}

async fn review(cluster: &Cluster, token: &str, audiences: &[&str]) -> Value {
    let review = json!({"spec": {"token": token, "audiences": audiences}});
    cluster.admin.create("/apis/authentication.k8s.io/v1/tokenreviews", review).await["status"].take()
}

#[tokio::test]
async fn the_flags_say_how_claims_become_a_user() {
    let provider = Provider::start().await;
    let claims = json!({"email": "ada@example.com", "teams": ["dev", "system:masters"], "team": "ops"});
    for (flags, user, groups) in [
        ("", &*format!("{}#ada", provider.url), &[][..]),
        ("--oidc-username-prefix - --oidc-groups-claim teams", "ada", &["dev"]),
        ("--oidc-username-prefix a: --oidc-groups-claim team --oidc-groups-prefix b:", "a:ada", &["b:ops"]),
        ("--oidc-username-claim email --oidc-groups-claim absent", "ada@example.com", &[]),
    ] {
        let cluster = provider.cluster(flags).await;
        let token = provider.token(&cluster, claims.clone());
        let groups = [groups, &["system:authenticated"]].concat();
        let expected = json!({"username": user, "groups": groups});
        assert_eq!(review(&cluster, &token, &[]).await["user"], expected);
        assert_eq!(review(&cluster, &token, &["vault"]).await["authenticated"], Value::Null);
        assert_eq!(cluster.bearer(&token).identity().await, expected);
    }
}

#[tokio::test]
async fn a_token_with_any_fault_is_refused() {
    let provider = Provider::start().await;
    let flags = "--oidc-username-claim email --oidc-groups-claim groups --oidc-required-claim sub=ada";
    let cluster = provider.cluster(flags).await;
    let now = cluster.server.api().now().as_second();
    for (mut changes, code) in [
        (json!({"aud": ["other", "kube"], "email_verified": true}), 200),
        (json!({"aud": "other"}), 401),
        (json!({"aud": null}), 401),
        (json!({"iss": "https://other.example.com"}), 401),
        (json!({"exp": now}), 401),
        (json!({"exp": null}), 401),
        (json!({"nbf": now + 1800}), 401),
        (json!({"iat": now + 1800}), 401),
        (json!({"sub": "bob"}), 401),
        (json!({"groups": [1]}), 401),
        (json!({"email_verified": false}), 401),
        (json!({"email": ""}), 401),
        (json!({"email": "system:serviceaccount:default:robot"}), 401),
        (json!({"email": "flyball-admin"}), 401),
    ] {
        changes.as_object_mut().unwrap().entry("email").or_insert("ada@example.com".into());
        assert_eq!(provider.user(&cluster, changes.clone()).get("/api").await.code, code, "{changes}");
    }
    let claims = provider.claims(&cluster, json!({"email": "ada@example.com"}));
    let by_hmac = jsonwebtoken::encode(&Header::default(), &claims, &EncodingKey::from_secret(b"shared"));
    let unsigned = format!("{}.{}.", BASE64.encode(r#"{"alg":"none"}"#), BASE64.encode(claims.to_string()));
    for token in [by_hmac.unwrap(), unsigned] {
        assert_eq!(cluster.bearer(&token).get("/api").await.code, 401);
    }
}

#[tokio::test]
async fn a_new_key_is_fetched_when_it_is_first_used_and_replaces_the_old() {
    let mut provider = Provider::start().await;
    let cluster = provider.cluster("").await;
    let old = provider.user(&cluster, json!({}));
    assert_eq!(old.get("/api").await.code, 200);
    provider.rotate().await;
    assert_eq!(provider.user(&cluster, json!({})).get("/api").await.code, 200);
    assert_eq!(old.get("/api").await.code, 401);
}

#[tokio::test]
async fn a_silent_provider_holds_up_only_the_tokens_whose_key_is_missing() {
    let provider = Provider::start().await;
    let silence = provider.published.write().await;
    let cluster = provider.cluster("").await;
    let ada = provider.user(&cluster, json!({}));
    let mut waiting = ada.get("/api").boxed();
    assert!((&mut waiting).now_or_never().is_none());
    assert_eq!(cluster.admin.get("/api").await.code, 200);
    assert_eq!(cluster.bearer("not-a-token").get("/api").await.code, 401);
    drop(silence);
    assert_eq!(waiting.await.code, 200);
}

#[tokio::test]
async fn a_failed_fetch_keeps_the_keys_that_are_known() {
    let mut provider = Provider::start().await;
    let cluster = provider.cluster("").await;
    let old = provider.user(&cluster, json!({}));
    assert_eq!(old.get("/api").await.code, 200);
    *provider.name.lock() = "https://other.example.com".into();
    provider.rotate().await;
    assert_eq!(provider.user(&cluster, json!({})).get("/api").await.code, 401);
    assert_eq!(old.get("/api").await.code, 200);
}

#[tokio::test]
async fn a_revocation_and_the_expiry_each_end_a_users_watches() {
    let provider = Provider::start().await;
    let cluster = provider.cluster("--oidc-username-prefix -").await;
    cluster.admin.create(&in_default("rolebindings"), binding("ClusterRole", "view", "ada")).await;
    let watch = format!("{CONFIGMAPS}?watch=1");

    let first = provider.user(&cluster, json!({}));
    let mut events = first.watch(&watch).await;
    cluster.revoke(Subject::User("ada".into())).await;
    assert_eq!(events.next().await.unwrap()["object"]["reason"], "Unauthorized");
    cluster.advance(120);
    assert_eq!(first.get("/api").await.code, 401);
    assert_eq!(provider.user(&cluster, json!({"iat": null})).get("/api").await.code, 401);

    let mut events = provider.user(&cluster, json!({})).watch(&watch).await;
    cluster.admin.create(CONFIGMAPS, named("seen")).await;
    assert_eq!(events.next().await.unwrap()["type"], "ADDED");
    cluster.advance(3600);
    assert_eq!(events.next().await.unwrap()["object"]["reason"], "Unauthorized");
}

#[test]
fn flags_that_cannot_work_are_refused() {
    let empty = NamedTempFile::new().unwrap();
    let provider = "--oidc-client-id kube --oidc-issuer-url https://127.0.0.1";
    for (flags, complaint) in [
        ("--oidc-issuer-url https://127.0.0.1", "--oidc-client-id"),
        ("--oidc-client-id kube --oidc-issuer-url http://127.0.0.1", "https://"),
        ("--oidc-groups-claim groups", "--oidc-issuer-url"),
        (&format!("{provider} --oidc-signing-algs HS256"), "expected RS256"),
        (&format!("{provider} --oidc-required-claim team"), "CLAIM=VALUE"),
        (&format!("{provider} --service-account-issuer https://127.0.0.1"), "must differ"),
        (&format!("{provider} --oidc-ca-file {}", empty.path().display()), "should hold certificates"),
    ] {
        let refusal = configure(flags).err().unwrap().to_string();
        assert!(refusal.contains(complaint), "{flags}: {refusal}");
    }
}

#[tokio::test]
async fn service_account_tokens_outlast_a_change_of_their_issuer() {
    const ACCOUNTS: &str = "/api/v1/namespaces/default/serviceaccounts";
    let (store, key) =
        (Arc::<flyball_store::MemoryStore>::default(), crate::new_key().unwrap().serialize_pem());
    let start = async |issuer: &str| {
        let tokens = configure(&format!("--service-account-issuer {issuer}")).unwrap();
        Cluster::start_with_tokens(
            store.clone(),
            Default::default(),
            KeyPair::from_pem(&key).unwrap(),
            tokens,
        )
        .await
    };
    let token = async |cluster: &Cluster, audiences: &[&str]| {
        let request = json!({"spec": {"audiences": audiences}});
        text(&cluster.admin.create(&format!("{ACCOUNTS}/robot/token"), request).await["status"]["token"])
            .to_owned()
    };
    let before = start("https://old.example.com").await;
    before.admin.create(ACCOUNTS, named("robot")).await;
    let (own, foreign) = (token(&before, &[]).await, token(&before, &["vault"]).await);
    let algorithms = [&own, &foreign].map(|token| jsonwebtoken::decode_header(token).unwrap().alg);
    assert_eq!(algorithms, [Algorithm::ES256, Algorithm::RS256]);
    drop(before);

    let after = start("https://new.example.com/").await;
    assert_eq!(review(&after, &foreign, &["vault"]).await["authenticated"], true);
    assert_eq!(after.bearer(&foreign).get("/api").await.code, 401);
    assert_eq!(
        review(&after, &token(&after, &[]).await, &[]).await["audiences"][0],
        "https://new.example.com/"
    );
    let configuration = after.bearer(&own).get("/.well-known/openid-configuration").await.json;
    assert_eq!(configuration["issuer"], "https://new.example.com/");
    assert_eq!(configuration["jwks_uri"], "https://new.example.com/openid/v1/jwks");
}
