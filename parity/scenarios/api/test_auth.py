"""Who a request is from, and what RBAC lets them do."""

import base64
import json

from harness import eventually, stays
from scenarios.api.support import config, refused

RBAC = "rbac.authorization.k8s.io"


def token_for(api, name, **spec):
    return api.call(
        "POST",
        f"{api.serviceaccounts.path}/{name}/token",
        json={"apiVersion": "authentication.k8s.io/v1", "kind": "TokenRequest", "spec": spec},
    )["status"]["token"]


def account(api, name="robot"):
    """A client that is a new ServiceAccount."""
    api.serviceaccounts.create({"metadata": {"name": name}})
    return api.as_token(token_for(api, name))


def rule(resource, *verbs, group="", **more):
    return {"apiGroups": [group], "resources": [resource], "verbs": list(verbs), **more}


def binding(api, role, kind="Role", to="robot"):
    return {
        "metadata": {"name": f"{api.namespace}-{role}-{to}"},
        "roleRef": {"apiGroup": RBAC, "kind": kind, "name": role},
        "subjects": [{"kind": "ServiceAccount", "name": to, "namespace": api.namespace}],
    }


def grant(api, *rules):
    api.roles.create({"metadata": {"name": "granted"}, "rules": list(rules)})
    api.rolebindings.create(binding(api, "granted"))


def can(client, verb, resource, group=""):
    attributes = {"namespace": client.namespace, "verb": verb, "group": group, "resource": resource}
    reviews = client.resource(
        "authorization.k8s.io/v1", "SelfSubjectAccessReview", "selfsubjectaccessreviews", False
    )
    return reviews.create({"spec": {"resourceAttributes": attributes}})["status"]["allowed"]


def whoami(client, **headers):
    return client.call(
        "POST",
        "/apis/authentication.k8s.io/v1/selfsubjectreviews",
        headers=headers,
        json={"apiVersion": "authentication.k8s.io/v1", "kind": "SelfSubjectReview"},
    )["status"]["userInfo"]


def test_requests_without_credentials_are_refused(api):
    anonymous = api.as_token("")
    assert anonymous.raw("GET", api.secrets.path).status_code in (401, 403)
    assert anonymous.raw("POST", api.configmaps.path, json=config("one")).status_code in (401, 403)
    assert api.configmaps.find("one") is None


def test_unknown_or_altered_tokens_are_refused(api):
    header, payload, signature = token_for(api, "default").split(".")
    claims = json.loads(base64.urlsafe_b64decode(payload + "=="))
    extended = (
        base64.urlsafe_b64encode(json.dumps(claims | {"exp": claims["exp"] + 60}).encode())
        .decode()
        .rstrip("=")
    )
    assert whoami(api.as_token(f"{header}.{payload}.{signature}"))
    for token in ("not-a-token", f"{header}.{extended}.{signature}", f"{header}.{payload}."):
        with refused("Unauthorized"):
            whoami(api.as_token(token))


def test_requested_token_identifies_its_account_and_grants_nothing(api):
    robot = account(api)
    user = whoami(robot)
    assert user["username"] == f"system:serviceaccount:{api.namespace}:robot"
    assert user["uid"] == api.serviceaccounts.get("robot")["metadata"]["uid"]
    assert {
        "system:authenticated",
        "system:serviceaccounts",
        f"system:serviceaccounts:{api.namespace}",
    } <= set(user["groups"])
    with refused("Forbidden"):
        robot.pods.list()
    with refused("NotFound"):
        token_for(api, "absent")


def test_token_dies_with_its_account_and_a_namesake_does_not_revive_it(api):
    robot = account(api)
    assert whoami(robot)
    api.serviceaccounts.delete("robot")
    eventually(lambda: robot.raw("GET", api.pods.path).status_code == 401)
    namesake = account(api)
    eventually(lambda: namesake.raw("GET", api.pods.path).status_code == 403)
    stays(lambda: robot.raw("GET", api.pods.path).status_code == 401, 1)


def test_role_allows_only_its_verbs_resources_and_namespace(api):
    robot = account(api)
    api.configmaps.create(config("one", a="1"))
    grant(api, rule("configmaps", "get", "list"))
    eventually(lambda: can(robot, "get", "configmaps"))
    assert robot.configmaps.get("one")["data"] == {"a": "1"}
    for attempt in (
        lambda: robot.configmaps.create(config("two")),
        lambda: robot.configmaps.patch("one", {}),
        lambda: robot.configmaps.delete("one"),
        robot.configmaps.watch,
        robot.secrets.list,
        robot.within("default").configmaps.list,
        robot.within(None).configmaps.list,
    ):
        with refused("Forbidden"):
            attempt()


def test_resource_names_narrow_a_rule_to_those_objects(api):
    robot = account(api)
    for name in ("open", "closed"):
        api.configmaps.create(config(name))
    grant(api, rule("configmaps", "get", "list", resourceNames=["open"]))
    eventually(lambda: robot.raw("GET", f"{api.configmaps.path}/open").ok)
    assert len(robot.configmaps.list(fieldSelector="metadata.name=open")) == 1
    for attempt in (
        lambda: robot.configmaps.get("closed"),
        lambda: robot.configmaps.get("absent"),
        robot.configmaps.list,
    ):
        with refused("Forbidden"):
            attempt()


def test_nobody_grants_more_than_they_hold(api):
    robot = account(api)
    grant(
        api,
        rule("roles", "create", "patch", group=RBAC),
        rule("rolebindings", "create", group=RBAC),
        rule("pods", "get"),
    )
    eventually(lambda: can(robot, "create", "roles", RBAC))
    robot.roles.create({"metadata": {"name": "held"}, "rules": [rule("pods", "get")]})
    robot.rolebindings.create(binding(api, "held", to="default"))
    for attempt in (
        lambda: robot.roles.create({"metadata": {"name": "more"}, "rules": [rule("secrets", "get")]}),
        lambda: robot.roles.patch("held", {"rules": [rule("pods", "*")]}),
        lambda: robot.rolebindings.create(binding(api, "cluster-admin", "ClusterRole")),
    ):
        with refused("Forbidden"):
            attempt()


def test_view_edit_and_admin_roles_are_built_in(api):
    holders = {
        ("list", "pods", ""): {"view", "edit", "admin"},
        ("watch", "deployments", "apps"): {"view", "edit", "admin"},
        ("get", "secrets", ""): {"edit", "admin"},
        ("create", "deployments", "apps"): {"edit", "admin"},
        ("delete", "jobs", "batch"): {"edit", "admin"},
        ("create", "rolebindings", RBAC): {"admin"},
        ("update", "resourcequotas", ""): set(),
    }
    clients = {role: account(api, role) for role in ("view", "edit", "admin")}
    for role in clients:
        api.rolebindings.create(binding(api, role, "ClusterRole", to=role))
    eventually(lambda: all(can(client, "list", "pods") for client in clients.values()))
    assert {
        action: {role for role, client in clients.items() if can(client, *action)} for action in holders
    } == holders
    assert not can(clients["admin"].within("default"), "list", "pods")


def test_kubectl_auth_can_i_answers_for_oneself_and_for_others(api, kubectl):
    def ask(*question):
        result = kubectl("auth", "can-i", *question, check=False)
        return result.returncode, result.stdout.split()[0]

    robot = f"--as=system:serviceaccount:{api.namespace}:robot"
    grant(api, rule("deployments", "list", group="apps"))
    eventually(lambda: ask("list", "deployments", robot) == (0, "yes"))
    assert ask("delete", "deployments", robot) == (1, "no")
    assert ask("delete", "deployments") == (0, "yes")
    assert "deployments.apps" in kubectl("auth", "can-i", "--list", robot).stdout


def test_impersonation_swaps_the_identity_and_needs_permission(api):
    as_guest = {"Impersonate-User": f"{api.namespace}-guest", "Impersonate-Group": f"{api.namespace}-guests"}
    user = whoami(api, **as_guest)
    assert user["username"] == f"{api.namespace}-guest" and f"{api.namespace}-guests" in user["groups"]
    with refused("Forbidden"):
        api.call("GET", api.secrets.path, headers=as_guest)
    with refused("Forbidden"):
        whoami(account(api), **as_guest)


def test_a_review_is_no_table(api):
    path, table = "/apis/authorization.k8s.io/v1/selfsubjectaccessreviews", "as=Table;v=v1;g=meta.k8s.io"
    review = {"spec": {"nonResourceAttributes": {"path": "/", "verb": "get"}}}
    for accepted, code in [
        (f"application/json;{table}", 406),
        (f"application/json;{table},application/json", 201),
    ]:
        assert api.raw("POST", path, json=review, headers={"Accept": accepted}).status_code == code
