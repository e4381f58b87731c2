//! Resizes that the node has judged: in place, by a restart, and across a change of agent.

use flyball_client::Backoff;

use super::*;

fn sized(name: &str, restarts_for: &str) -> Value {
    let amounts = json!({"cpu": "2", "memory": "2"});
    json!({
        "name": name,
        "resources": {"requests": amounts, "limits": amounts},
        "resizePolicy": [{"resourceName": restarts_for, "restartPolicy": "RestartContainer"}],
    })
}

impl Scenario {
    /// The node admits these amounts of a resource, one for each container.
    fn admit(&mut self, second: i64, name: &str, amounts: &[i64]) -> &mut Self {
        self.at(second, |scenario| {
            scenario.pod.metadata.generation = second + 1;
            for (container, &amount) in scenario.pod.spec.containers.iter_mut().zip(amounts) {
                container.resources.requests.insert(name, flyball_api::Quantity::from_units(amount));
                container.resources.limits = container.resources.requests.clone();
            }
        })
    }

    fn finish_resize(&mut self, second: i64) -> &mut Self {
        self.at(second, |Scenario { pod, observed, .. }| {
            for (index, _) in runs_to_resize(pod, observed) {
                observed.containers[index].record_resize(pod.container(index).resources.clone());
            }
            observed.resize = Progress::default();
        })
    }

    /// The first container's allocated request and actual limit, by its status, and the limit that the sandbox needs.
    fn memory(&self) -> [i64; 3] {
        let status = &self.pod.status.container_statuses[0];
        let sandbox = self.pod.with_room_for(self.observed.runs()).resources();
        [
            status.allocated_resources.as_deref().unwrap(),
            &status.resources.as_ref().unwrap().limits,
            &sandbox.limits,
        ]
        .map(|amounts| amounts.amount("memory").units())
    }
}

#[test]
fn containers_are_resized_in_place_and_those_that_shrink_go_first() {
    let mut scenario = scenario(json!({"containers": [sized("a", "cpu"), sized("b", "cpu")]}));
    assert_eq!(scenario.admit(1, "memory", &[5, 1]).memory(), [5, 2, 7]);
    assert_eq!(scenario.finish_resize(2).memory(), [5, 5, 6]);
    scenario.assert_log(expect![[r#"
        0: start a, start b => Running, ready [a running, b running]
        1: resize b a => Running, ready, PodResizeInProgress [a running, b running]
        2:  => Running, ready [a running, b running]
    "#]]);
}

#[test]
fn a_policy_restarts_its_container_at_once_however_that_exits() {
    let mut scenario = scenario(json!({"restartPolicy": "OnFailure", "containers": [sized("a", "memory")]}));
    scenario.admit(1, "memory", &[3]).exit(2, "a", 0).admit(3, "memory", &[4]).exit(4, "a", 143);
    assert_eq!(scenario.memory(), [4, 4, 4]);
    scenario.assert_log(expect![[r#"
        0: start a => Running, ready [a running]
        1: TERM a, wake at 31 => Running, ready, PodResizeInProgress [a running]
        2: start a => Running, ready [a' running]
        3: TERM a, wake at 33 => Running, ready, PodResizeInProgress [a' running]
        4: start a => Running, ready [a'' running]
    "#]]);
}

#[test]
fn a_resize_that_fails_is_shown_and_tried_again_and_takes_turns_with_starts() {
    let retry = Backoff { first: seconds(5), longest: seconds(5) };
    scenario(json!({"containers": [sized("a", "cpu"), sized("b", "cpu")]}))
        .admit(1, "memory", &[1])
        .exit(2, "b", 1)
        .at(3, |it| it.observed.resize.fail(Failure::new("Error", "in use"), retry, it.now.instant))
        .tick(8)
        .finish_resize(9)
        .assert_log(expect![[r#"
            0: start a, start b => Running, ready [a running, b running]
            1: resize a => Running, ready, PodResizeInProgress [a running, b running]
            2:  => Running, PodResizeInProgress [a running, b exit 1]
            3: start b, wake at 8 => Running, ready, PodResizeInProgress Error [a running, b' running]
            8: resize a => Running, ready, PodResizeInProgress Error [a running, b' running]
            9:  => Running, ready [a running, b' running]
        "#]]);
}

#[test]
fn a_pending_resize_is_shown_for_as_long_as_it_lasts() {
    scenario(json!({"containers": [sized("a", "cpu")]}))
        .at(1, |it| it.pod.spec.pending_resize = Some(Failure::new("Deferred", "no room").into()))
        .at(2, |it| it.pod.spec.pending_resize = None)
        .assert_log(expect![[r#"
            0: start a => Running, ready [a running]
            1:  => Running, ready, PodResizePending Deferred [a running]
            2:  => Running, ready [a running]
        "#]]);
}

#[test]
fn a_new_agent_goes_on_with_a_resize() {
    let mut scenario = scenario(json!({"containers": [sized("a", "cpu")]}));
    scenario.admit(1, "memory", &[3]).recover(2, true);
    assert_eq!(scenario.log[2], "2: resize a => Running, ready, PodResizeInProgress [a running]");
}

#[test]
fn a_run_of_an_earlier_release_is_left_alone_and_gains_its_resources() {
    let mut scenario = scenario(json!({"containers": [sized("a", "memory")]}));
    let mut record = json!(scenario.container("a").run);
    record.as_object_mut().unwrap().remove("resources").unwrap();
    scenario.container("a").run = serde_json::from_value(record).unwrap();
    scenario.pod.metadata.generation = 2;
    assert_eq!(scenario.recover(1, true).log[1], "1:  => Running, ready [a running]");
    assert_eq!(scenario.memory(), [2, 2, 2]);
}

#[test]
fn a_simulated_pod_reports_resources_only_if_it_has_some_and_has_changed() {
    for (container, generation, reports) in
        [(json!({"name": "a"}), 2, false), (sized("a", "cpu"), 1, false), (sized("a", "cpu"), 2, true)]
    {
        let mut scenario = scenario(json!({"containers": [container]}));
        scenario.at(1, |it| it.pod.metadata.generation = generation);
        let status = json!(scenario.pod.status.container_statuses[0]);
        assert_eq!(
            ["resources", "allocatedResources"].map(|field| status.get(field).is_some()),
            [reports; 2]
        );
    }
}
