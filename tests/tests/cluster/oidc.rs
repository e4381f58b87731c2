//! The real kubectl, with the test in the place of an OIDC provider.

use std::process::Command;

use axum::{
    Router,
    routing::{get, post},
};
use base64::prelude::{BASE64_URL_SAFE_NO_PAD as BASE64, Engine};
use flyball_tests::{Cluster, Run};
use ring::rand::SystemRandom;
use ring::signature::{ECDSA_P256_SHA256_FIXED_SIGNING, EcdsaKeyPair, KeyPair};
use serde_json::json;
use tokio::net::TcpListener;

use crate::https;

/// Trades the refresh token `ada` for an ID token of hers. Returns its URL, and writes `provider.crt`.
async fn start_provider(cluster: &Cluster) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("https://{}", listener.local_addr().unwrap());
    let (algorithm, random) = (&ECDSA_P256_SHA256_FIXED_SIGNING, SystemRandom::new());
    let key = EcdsaKeyPair::generate_pkcs8(algorithm, &random).unwrap();
    let key = EcdsaKeyPair::from_pkcs8(algorithm, key.as_ref(), &random).unwrap();
    let (x, y) = key.public_key().as_ref()[1..].split_at(32);
    let keys = json!({"keys": [{"kty": "EC", "crv": "P-256", "x": BASE64.encode(x), "y": BASE64.encode(y)}]});

    let now = jiff::Timestamp::now().as_second();
    let claims = json!({"iss": url, "aud": "kube", "sub": "ada", "iat": now, "exp": now + 3600});
    let signed = [json!({"alg": "ES256"}), claims].map(|part| BASE64.encode(part.to_string())).join(".");
    let token = format!("{signed}.{}", BASE64.encode(key.sign(&random, signed.as_bytes()).unwrap()));
    let grant = async move |form: String| {
        assert!(form.contains("refresh_token=ada"), "{form}");
        let tokens = json!({"access_token": "unused", "token_type": "Bearer", "id_token": token});
        ([("content-type", "application/json")], tokens.to_string())
    };
    let configuration =
        json!({"issuer": url, "jwks_uri": format!("{url}/keys"), "token_endpoint": format!("{url}/token")});
    let routes = Router::new()
        .route("/.well-known/openid-configuration", get(configuration.to_string()))
        .route("/keys", get(keys.to_string()))
        .route("/token", post(grant));
    cluster.write("provider.crt", &https::serve(listener, routes));
    url
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs kubectl: cargo xtask e2e clients"]
async fn kubectl_signs_in_through_an_oidc_provider() {
    let cluster = Cluster::unstarted();
    let (url, authority) = (start_provider(&cluster).await, cluster.scratch().join("provider.crt"));
    cluster
        .flyball("up --port 0 --runtime simulated --nodes 1 --managers 1")
        .envs([("FLYBALL_OIDC_ISSUER_URL", url.as_str()), ("FLYBALL_OIDC_CLIENT_ID", "kube")])
        .envs([("FLYBALL_OIDC_SIGNING_ALGS", "ES256"), ("FLYBALL_OIDC_USERNAME_PREFIX", "oidc:")])
        .env("FLYBALL_OIDC_CA_FILE", &authority)
        .succeeds();
    let provider = json!({"idp-issuer-url": url, "idp-certificate-authority": authority, "client-id": "kube", "refresh-token": "ada"});
    let server = json!({"server": cluster.kubeconfig().server, "certificate-authority": cluster.dir().join("pki/ca.crt")});
    let kubeconfig = json!({
        "current-context": "a",
        "contexts": [{"name": "a", "context": {"cluster": "a", "user": "a"}}],
        "clusters": [{"name": "a", "cluster": server}],
        "users": [{"name": "a", "user": {"auth-provider": {"name": "oidc", "config": provider}}}],
    });
    cluster.write("ada.json", &kubeconfig.to_string());
    let as_ada = |arguments: &str| {
        let mut command = Command::new("kubectl");
        command.args(arguments.split(' ')).env("KUBECONFIG", cluster.scratch().join("ada.json"));
        command.env("HOME", cluster.scratch());
        command
    };

    assert_eq!(as_ada("auth whoami -o jsonpath={.status.userInfo.username}").succeeds(), "oidc:ada");
    assert!(as_ada("get pods").fails().contains("Forbidden"));
    cluster.kubectl("create rolebinding ada --clusterrole view --user oidc:ada").succeeds();
    as_ada("get pods").succeeds();
}
