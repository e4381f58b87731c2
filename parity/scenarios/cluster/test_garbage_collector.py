"""An object lives for as long as one of its owners does."""

import uuid

import pytest

from harness import eventually, owned_by, stays

NEW_KIND_NOTICED = 120  # seconds; a collector may look for new kinds only now and then


def make(collection, name, *owners, finalizers=(), **reference):
    return collection.create(
        {
            "metadata": {
                "name": name,
                "finalizers": list(finalizers),
                "ownerReferences": [entry for owner in owners for entry in owned_by(owner, **reference)],
            }
        }
    )


def present(collection, *names):
    return {name for name in names if collection.find(name)}


def test_deleting_an_owner_collects_the_whole_chain_below_it(api):
    top = make(api.configmaps, "top")
    upper = make(api.configmaps, "upper", top)
    lower = make(api.secrets, "lower", upper)
    make(api.configmaps, "bottom", lower)
    make(api.configmaps, "sibling", top)
    api.configmaps.delete("upper")
    eventually(lambda: not api.secrets.find("lower") and not api.configmaps.find("bottom"))
    assert present(api.configmaps, "top", "upper", "sibling") == {"top", "sibling"}


def test_background_deletion_does_not_wait_for_dependents(api):
    owner = make(api.configmaps, "owner")
    make(api.configmaps, "child", owner, finalizers=["example.com/hold"], blockOwnerDeletion=True)
    api.configmaps.delete("owner", propagationPolicy="Background")
    assert api.configmaps.find("owner") is None
    eventually(lambda: api.configmaps.get("child")["metadata"]["deletionTimestamp"])
    api.configmaps.patch("child", {"metadata": {"finalizers": None}})
    eventually(lambda: not api.configmaps.find("child"))


def test_foreground_deletion_keeps_the_owner_until_blocking_dependents_are_gone(api):
    owner = make(api.configmaps, "owner")
    make(api.configmaps, "quick", owner, blockOwnerDeletion=True)
    make(api.configmaps, "held", owner, finalizers=["example.com/hold"], blockOwnerDeletion=True)
    api.configmaps.delete("owner", propagationPolicy="Foreground")
    eventually(
        lambda: (
            not api.configmaps.find("quick") and api.configmaps.get("held")["metadata"]["deletionTimestamp"]
        )
    )
    stays(lambda: api.configmaps.find("owner"))
    waiting = api.configmaps.get("owner")["metadata"]
    assert "deletionTimestamp" in waiting and "foregroundDeletion" in waiting["finalizers"]
    api.configmaps.patch("held", {"metadata": {"finalizers": None}})
    eventually(lambda: not present(api.configmaps, "owner", "held"))


def test_orphaning_keeps_dependents_and_drops_their_reference(api):
    make(api.configmaps, "child", make(api.configmaps, "owner"))
    api.configmaps.delete("owner", propagationPolicy="Orphan")
    eventually(lambda: not api.configmaps.find("owner"))
    assert not api.configmaps.get("child")["metadata"].get("ownerReferences")
    stays(lambda: api.configmaps.find("child"))


@pytest.mark.parametrize("policy", ["Background", "Foreground"])
def test_dependent_lives_until_its_last_owner_is_gone(api, policy):
    make(
        api.configmaps,
        "shared",
        make(api.configmaps, "one"),
        make(api.configmaps, "two"),
        blockOwnerDeletion=True,
    )
    api.configmaps.delete("one", propagationPolicy=policy)
    eventually(lambda: not api.configmaps.find("one"))
    stays(lambda: api.configmaps.find("shared"))
    api.configmaps.delete("two", propagationPolicy=policy)
    eventually(lambda: not present(api.configmaps, "two", "shared"))


def test_namesake_of_a_deleted_owner_does_not_keep_its_dependents(api):
    old = make(api.configmaps, "owner")
    make(api.configmaps, "early", old)
    api.configmaps.delete("owner")
    new = make(api.configmaps, "owner")
    make(api.configmaps, "current", new)
    make(api.configmaps, "late", old)
    eventually(lambda: not present(api.configmaps, "early", "late"))
    stays(lambda: present(api.configmaps, "owner", "current") == {"owner", "current"})


def test_dependent_of_an_owner_that_never_existed_is_collected(api):
    ghost = {
        "apiVersion": "apps/v1",
        "kind": "Deployment",
        "metadata": {"name": "ghost", "uid": str(uuid.uuid4())},
    }
    make(api.configmaps, "dangling", ghost)
    eventually(lambda: not api.configmaps.find("dangling"))


@pytest.mark.parametrize("policy", ["Background", "Foreground"])
def test_ownership_cycle_lasts_until_one_member_is_deleted(api, policy):
    hen = make(api.configmaps, "hen")
    egg = make(api.configmaps, "egg", hen, blockOwnerDeletion=True)
    api.configmaps.patch("hen", {"metadata": {"ownerReferences": owned_by(egg, blockOwnerDeletion=True)}})
    stays(lambda: present(api.configmaps, "hen", "egg") == {"hen", "egg"}, 1)
    api.configmaps.delete("hen", propagationPolicy=policy)
    eventually(lambda: not present(api.configmaps, "hen", "egg"))


def test_cluster_scoped_owner_takes_dependents_of_both_scopes(api, create_global):
    owner = create_global(api.clusterroles, {"metadata": {"name": f"{api.namespace}-owner"}})
    child = f"{api.namespace}-child"
    create_global(api.clusterroles, {"metadata": {"name": child, "ownerReferences": owned_by(owner)}})
    make(api.configmaps, child, owner)
    stays(lambda: api.configmaps.find(child) and api.clusterroles.find(child), 1)
    api.clusterroles.delete(owner["metadata"]["name"])
    eventually(lambda: not api.configmaps.find(child) and not api.clusterroles.find(child))


@pytest.mark.slow
def test_custom_resources_own_and_are_owned(api, widgets):
    make(widgets, "dependent", make(api.configmaps, "owner"))
    make(api.configmaps, "dependent", make(widgets, "owner"))
    api.configmaps.delete("owner")
    eventually(lambda: not widgets.find("dependent"), within=NEW_KIND_NOTICED)
    assert api.configmaps.find("dependent")
    widgets.delete("owner")
    eventually(lambda: not api.configmaps.find("dependent"), within=NEW_KIND_NOTICED)
