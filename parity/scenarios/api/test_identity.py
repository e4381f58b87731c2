"""Identities that others can check: the discovery of token keys, and CertificateSigningRequests."""

import base64
import json
from datetime import UTC, datetime

import pytest
import requests
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec, padding, rsa, utils

from harness import condition, eventually
from scenarios.api.support import names, refused
from scenarios.api.test_auth import account, binding, can, rule, token_for, whoami

GROUP = "certificates.k8s.io"
CLIENT_SIGNER = "kubernetes.io/kube-apiserver-client"
PEM = serialization.Encoding.PEM


def signing_requests(client):
    return client.resource(f"{GROUP}/v1", "CertificateSigningRequest", "certificatesigningrequests", False)


def request(name, subject="CN=ada", key=None, **spec):
    builder = x509.CertificateSigningRequestBuilder().subject_name(x509.Name.from_rfc4514_string(subject))
    signed = builder.sign(key or ec.generate_private_key(ec.SECP256R1()), hashes.SHA256())
    encoded = base64.b64encode(signed.public_bytes(PEM)).decode()
    return {
        "metadata": {"name": name},
        "spec": {"request": encoded, "signerName": CLIENT_SIGNER, "usages": ["client auth"], **spec},
    }


def conditions(*types, status="True"):
    return {"status": {"conditions": [{"type": each, "status": status} for each in types]}}


def unpadded(text):
    return base64.urlsafe_b64decode(text + "==")


def verify(key, message, signature):
    """Raises an error unless this JSON Web Key has made the signature."""
    if key["alg"] == "RS256":
        numbers = rsa.RSAPublicNumbers(*(int.from_bytes(unpadded(key[part])) for part in "en"))
        numbers.public_key().verify(signature, message, padding.PKCS1v15(), hashes.SHA256())
    else:
        point = b"\x04" + unpadded(key["x"]) + unpadded(key["y"])
        der = utils.encode_dss_signature(int.from_bytes(signature[:32]), int.from_bytes(signature[32:]))
        public = ec.EllipticCurvePublicKey.from_encoded_point(ec.SECP256R1(), point)
        public.verify(der, message, ec.ECDSA(hashes.SHA256()))


@pytest.mark.parametrize("audiences", [[], ["vault"]])
def test_a_service_account_discovers_the_key_of_its_token(api, audiences):
    robot = account(api)
    header, claims, signature = token_for(api, "robot", audiences=audiences).split(".")
    configuration = robot.call("GET", "/.well-known/openid-configuration")
    assert configuration["issuer"] == json.loads(unpadded(claims))["iss"]
    assert configuration["jwks_uri"].endswith("/openid/v1/jwks")

    published = robot.raw("GET", "/openid/v1/jwks")
    assert published.headers["Content-Type"] == "application/jwk-set+json"
    [key] = [key for key in published.json()["keys"] if key["kid"] == json.loads(unpadded(header))["kid"]]
    assert key["alg"] in configuration["id_token_signing_alg_values_supported"]
    verify(key, f"{header}.{claims}".encode(), unpadded(signature))
    assert api.raw("GET", "/openid/v1/jwks", headers={"Impersonate-User": "ada"}).status_code == 403


def test_an_approved_signing_request_gives_a_working_certificate(api, kubectl, tmp_path):
    csrs, name, key = signing_requests(api), api.namespace, rsa.generate_private_key(65537, 2048)
    created = csrs.create(request(name, "CN=ada,O=dev", key, expirationSeconds=7200, username="somebody"))
    requester = whoami(api)["username"]
    assert created["spec"]["username"] == requester
    kubectl("certificate", "approve", name)
    certificate = base64.b64decode(eventually(lambda: csrs.get(name)["status"]["certificate"]))
    left = x509.load_pem_x509_certificate(certificate).not_valid_after_utc - datetime.now(UTC)
    assert 6600 < left.total_seconds() <= 7200

    heading, row = (line.split() for line in kubectl("get", "csr", name).stdout.splitlines())
    assert heading == ["NAME", "AGE", "SIGNERNAME", "REQUESTOR", "REQUESTEDDURATION", "CONDITION"]
    assert row[2:] == [CLIENT_SIGNER, requester, "120m", "Approved,Issued"]

    private = key.private_bytes(PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    (tmp_path / "ada.pem").write_bytes(certificate + private)
    with requests.Session() as ada:
        ada.trust_env, ada.verify, ada.cert = False, api.authority, str(tmp_path / "ada.pem")
        review = {"apiVersion": "authentication.k8s.io/v1", "kind": "SelfSubjectReview"}
        answer = ada.post(f"{api.server}/apis/authentication.k8s.io/v1/selfsubjectreviews", json=review)
    user = answer.json()["status"]["userInfo"]
    assert (user["username"], user["groups"]) == ("ada", ["dev", "system:authenticated"])


def test_the_client_signer_refuses_a_signing_request_for_more_than_a_client(api):
    csrs, name = signing_requests(api), api.namespace
    with refused("Forbidden"):
        csrs.create(request(name, "CN=ada,O=system:masters"))
    csrs.create(request(name, usages=["client auth", "server auth"]))
    csrs.patch(f"{name}/approval", conditions("Approved"))
    assert (
        eventually(lambda: csrs.get(name)["status"]["conditions"][1])["reason"] == "SignerValidationFailure"
    )
    assert condition(csrs.get(name), "Failed")
    assert "certificate" not in csrs.get(name)["status"]


def test_a_signing_request_keeps_its_spec_and_its_decision(api, kubectl):
    csrs, name, signer = signing_requests(api), api.namespace, f"example.com/{api.namespace}"
    for field, value in [("request", "dGV4dA=="), ("signerName", "a/b"), ("expirationSeconds", 599)]:
        with refused("Invalid", f"spec.{field}"):
            csrs.create(request(name, **{field: value}))
    created = csrs.create(request(name, signerName=signer) | conditions("Approved"))
    assert created["status"] == {}
    assert names(csrs.list(fieldSelector=f"spec.signerName={signer}")) == [name]
    assert csrs.patch(name, {"spec": {"username": "bob", "usages": ["any"]}})["spec"] == created["spec"]

    with refused("Invalid", "status.conditions"):
        csrs.patch(f"{name}/status", conditions("Approved"))
    with refused("Invalid", "status.certificate"):
        csrs.patch(f"{name}/status", {"status": {"certificate": "dGV4dA=="}})
    kubectl("certificate", "deny", name)
    [denied] = csrs.get(name)["status"]["conditions"]
    assert (denied["type"], denied["status"]) == ("Denied", "True")
    assert denied["lastTransitionTime"]
    for change in [conditions(), conditions("Denied", "Approved"), conditions("Denied", status="False")]:
        with refused("Invalid", "status.conditions"):
            csrs.patch(f"{name}/approval", change)


def test_answering_a_signing_request_takes_a_right_to_its_signer(api):
    robot, name = account(api), api.namespace
    rules = [
        rule("certificatesigningrequests/approval", "patch", group=GROUP),
        rule("certificatesigningrequests/status", "patch", group=GROUP),
        rule("signers", "approve", group=GROUP, resourceNames=["example.com/*"]),
    ]
    api.clusterroles.create({"metadata": {"name": name}, "rules": rules})
    api.clusterrolebindings.create(binding(api, name, "ClusterRole"))
    eventually(lambda: can(robot, "patch", "certificatesigningrequests/status", GROUP))
    for domain in ["example.com", "example.org"]:
        signing_requests(api).create(request(f"{name}.{domain}", signerName=f"{domain}/a"))

    csrs = signing_requests(robot)
    with refused("Forbidden"):
        csrs.patch(f"{name}.example.org/approval", conditions("Approved"))
    applied = {"metadata": {"name": f"{name}.example.com"}} | conditions("Approved")
    assert condition(
        csrs.patch(f"{name}.example.com/approval", applied, "apply", fieldManager="a"), "Approved"
    )
    with refused("Forbidden"):
        csrs.patch(f"{name}.example.com/status", conditions("Approved", "Failed"))
