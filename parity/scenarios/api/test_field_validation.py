"""The phrases in which strict field validation refuses, since clients match on them."""

STRICT = {"fieldValidation": "Strict", "fieldManager": "test"}


def refusal(api, method, path, media_type, text):
    answer = api.raw(
        method, api.configmaps.path + path, params=STRICT, data=text, headers={"Content-Type": media_type}
    )
    assert not answer.ok
    return answer.json()["message"]


def test_unknown_and_repeated_fields_are_named_together(api):
    text = '{"metadata": {"name": "a", "colour": "red"}, "data": {"k": "1", "k": "2"}}'
    message = refusal(api, "POST", "", "application/json", text)
    assert 'strict decoding error: unknown field "metadata.colour", duplicate field "data.k"' in message


def test_an_apply_names_a_field_that_the_schema_lacks(api):
    text = "apiVersion: v1\nkind: ConfigMap\nmetadata: {name: a, colour: red}\n"
    message = refusal(api, "PATCH", "/a", "application/apply-patch+yaml", text)
    assert ".metadata.colour: field not declared in schema" in message


def test_an_apply_names_the_line_of_a_repeated_key(api):
    text = "\napiVersion: v1\nkind: ConfigMap\nmetadata: {name: a}\ndata:\n  k: one\n  k: two\n\n  l: three\n"
    message = refusal(api, "PATCH", "/a", "application/apply-patch+yaml", text)
    assert 'line 7: key "k" already set in map' in message
