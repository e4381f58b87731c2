"""OpenAPI v2, as JSON and as the protobuf that kubectl reads."""

from harness import eventually


def test_v2_describes_built_in_kinds(api, kubectl):
    document = api.call("GET", "/openapi/v2")
    spec = document["definitions"]["io.k8s.api.core.v1.PodSpec"]
    assert spec["required"] == ["containers"]
    containers = spec["properties"]["containers"]
    assert containers["items"]["$ref"] == "#/definitions/io.k8s.api.core.v1.Container"
    assert containers["x-kubernetes-patch-merge-key"] == "name"
    patch = document["paths"]["/apis/apps/v1/namespaces/{namespace}/deployments/{name}"]["patch"]
    assert patch["x-kubernetes-group-version-kind"]["kind"] == "Deployment"

    explained = kubectl("explain", "deployment.spec.template.spec", "--output=plaintext-openapiv2").stdout
    assert "containers\t<[]Object> -required-" in explained
    assert "nodeSelector\t<map[string]string>" in explained


def test_v2_follows_a_custom_kind(api, kubectl):
    group = f"{api.namespace}.example.com"
    size = {"type": "integer", "minimum": 1, "description": "How large it is."}
    spec = {
        "type": "object",
        "required": ["size", "note"],
        "properties": {"size": size | {"default": 1}, "note": {"type": "string", "nullable": True}},
    }
    schema = {"openAPIV3Schema": {"type": "object", "properties": {"spec": spec}}}
    definition = {
        "group": group,
        "scope": "Namespaced",
        "names": {"kind": "Gadget", "plural": "gadgets"},
        "versions": [{"name": "v1", "served": True, "storage": True, "schema": schema}],
    }

    def published():
        return api.call("GET", "/openapi/v2")["definitions"].get(f"com.example.{api.namespace}.v1.Gadget")

    api.customresourcedefinitions.create({"metadata": {"name": f"gadgets.{group}"}, "spec": definition})
    try:
        eventually(published)
        wanted = {"type": "object", "required": ["size"], "properties": {"size": size, "note": {}}}
        assert published()["properties"]["spec"] == wanted
        explained = kubectl("explain", f"gadgets.{group}", "--output=plaintext-openapiv2", "--recursive")
        assert "size\t<integer>" in explained.stdout
    finally:
        api.customresourcedefinitions.delete(f"gadgets.{group}")
    eventually(lambda: published() is None)
