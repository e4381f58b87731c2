//! A plan as people read it: the objects, then the pods of each workload, then the verdict.

use std::collections::HashSet;

use flyball_forecast::{
    Count, DeletionCause, Placement, Problem, ProblemKind, Workload, WorkloadId,
    plan::{HelmRelease, Object, Outcome, Report},
};
use itertools::Itertools;

use crate::{
    diff,
    terminal::{Palette, Tone},
};

/// The most nodes or pods that one line names. JSON output has them all.
const MAX_NAMES: usize = 5;
const INDENT: &str = "    ";

pub fn render(report: &Report, palette: Palette) -> String {
    let renderer = Renderer { default_namespace: &report.default_namespace, palette };
    let upgrade = report.helm_release.as_ref().map(|HelmRelease { name, namespace, revision }| {
        let (tone, rest) = match revision {
            Some(revision) => (Tone::Plain, format!(", from revision {revision}.")),
            None => (
                Tone::Warning,
                ". Its record cannot be read, so what the chart has dropped may be missed.".into(),
            ),
        };
        renderer.line(tone, format!("Upgrading the Helm release {name} in {namespace}{rest}"))
    });
    let cordons =
        report.drained.iter().map(|node| renderer.line(Tone::Strong, format!("node/{node} drained")));
    let sections = [
        upgrade.unwrap_or_default(),
        report.objects.iter().map(|object| renderer.object(object)).chain(cordons).collect(),
        report.workloads.iter().map(|workload| renderer.workload(workload)).collect(),
        renderer.conclusion(report),
    ];
    sections.iter().filter(|section| !section.is_empty()).join("\n")
}

struct Renderer<'a> {
    default_namespace: &'a str,
    palette: Palette,
}

impl Renderer<'_> {
    fn object(&self, Object { name, namespace, source, outcome, hook, warnings }: &Object) -> String {
        let title = self.title(name, namespace);
        let role = hook.map(|hook| format!(", as a {} hook", hook.name())).unwrap_or_default();
        let heading = |verb| self.line(Tone::Strong, format!("{title} {verb}{role}"));
        let mut text = match outcome {
            Outcome::Created => heading("created"),
            Outcome::Configured { changes } => {
                heading("configured") + &diff::render(changes, INDENT, self.palette)
            }
            Outcome::Deleted => heading("deleted"),
            Outcome::Unchanged => self.line(Tone::Faint, format!("{title} unchanged")),
            Outcome::Refused { reason } => {
                let reasons: String = reason.lines().map(|line| self.detail(Tone::Bad, line)).collect();
                self.line(Tone::Strong, format!("{title} refused ({source})")) + &reasons
            }
        };
        text.extend(
            warnings.iter().map(|warning| self.detail(Tone::Warning, &format!("warning: {warning}"))),
        );
        text
    }

    fn workload(&self, workload: &Workload) -> String {
        let title = self.workload_title(&workload.id);
        let mut text = self.line(Tone::Strong, format!("{title}: {}", summary(workload)));
        text += &self.places("placed on", workload.created.iter().chain(&workload.started));
        let assumed = assumed_scheduled(workload);
        if assumed > 0 {
            let line = format!("{assumed} taken to find a node, by a scheduler that is not part of the plan");
            text += &self.detail(Tone::Warning, &line);
        }
        let deleted = workload.deleted.iter().into_group_map_by(|pod| &pod.cause);
        for (cause, deleted) in deleted.into_iter().sorted_by_key(|(cause, _)| *cause) {
            let what = match cause {
                DeletionCause::Retired => "removed from".into(),
                DeletionCause::Drained => "evicted from".into(),
                DeletionCause::Tainted => "evicted by a taint from".into(),
                DeletionCause::Preempted { by } => format!("preempted by {} on", self.workload_title(by)),
            };
            text += &self.places(&what, deleted.iter().map(|pod| &pod.placement));
        }
        text.extend(workload.problems.iter().map(|problem| self.detail(Tone::Bad, &describe(problem))));
        text
    }

    /// Such as `3 placed on node-0 (2), node-1`. Pods that have no node are left out.
    fn places<'a>(&self, what: &str, pods: impl Iterator<Item = &'a Placement>) -> String {
        let counts = pods.filter_map(|placement| placement.node.as_ref()).counts();
        let total: usize = counts.values().sum();
        let nodes = counts.into_iter().sorted_by(|a, b| b.1.cmp(&a.1).then(a.0.cmp(b.0)));
        let nodes =
            nodes.map(|(node, count)| if count > 1 { format!("{node} ({count})") } else { node.to_string() });
        match total {
            0 => String::new(),
            _ => self.detail(Tone::Plain, &format!("{total} {what} {}", short_list(nodes.collect()))),
        }
    }

    fn conclusion(&self, report: &Report) -> String {
        let mut text = String::new();
        if report.skipped_hooks > 0 {
            let hooks = plural(report.skipped_hooks, "Helm hook");
            text += &self.line(Tone::Faint, format!("Leaves out {hooks} that an install does not run."));
        }
        for gap in &report.unread {
            let line = format!("You may not watch {}, so {}.", gap.unread.join(", "), gap.consequence);
            text += &self.line(Tone::Warning, line);
        }
        if !report.assumptions.is_empty() {
            text += &self.line(Tone::Faint, format!("Assumes that {}.", report.assumptions.join("; ")));
        }
        let problems = plural(report.problems(), "problem");
        text + &match (report.healthy, report.stops_before_writing) {
            (true, _) if report.workloads.is_empty() => {
                self.line(Tone::Good, "Healthy. No pod would change.".into())
            }
            (true, _) => self.line(Tone::Good, "Healthy.".into()),
            (false, true) => {
                self.line(Tone::Bad, format!("Not healthy: {problems}. Nothing would be applied."))
            }
            (false, false) => self.line(Tone::Bad, format!("Not healthy: {problems}.")),
        }
    }

    fn workload_title(&self, WorkloadId { namespace, kind, name, api_version }: &WorkloadId) -> String {
        let group = api_version.split_once('/').map(|(group, _)| format!(".{group}")).unwrap_or_default();
        self.title(&format!("{}{group}/{name}", kind.to_lowercase()), namespace)
    }

    fn title(&self, name: &str, namespace: &str) -> String {
        if namespace.is_empty() || namespace == self.default_namespace {
            name.into()
        } else {
            format!("{name} in {namespace}")
        }
    }

    fn line(&self, tone: Tone, text: String) -> String {
        self.palette.paint(tone, text) + "\n"
    }

    fn detail(&self, tone: Tone, text: &str) -> String {
        format!("{INDENT}{}\n", self.palette.paint(tone, text))
    }
}

/// Such as `3 pods replaced, 1 created; ready 3/3 -> 4/4`.
fn summary(workload: &Workload) -> String {
    let (created, deleted) = (workload.created.len(), workload.deleted.len());
    let replaced = created.min(deleted);
    let counts = [
        (replaced, "replaced"),
        (created - replaced, "created"),
        (deleted - replaced, "deleted"),
        (workload.started.len(), "started"),
    ];
    let counts = counts.into_iter().filter(|(count, _)| *count > 0).enumerate();
    let pods = counts.map(|(index, (count, verb))| match index {
        0 => format!("{} {verb}", plural(count, "pod")),
        _ => format!("{count} {verb}"),
    });
    let share = |count: Count| format!("{}/{}", count.ready, count.wanted);
    let readiness = match (workload.before, workload.after) {
        _ if matches!(workload.id.kind.as_str(), "Job" | "Pod") => String::new(),
        (Some(before), Some(after)) if before != after => {
            format!("ready {} -> {}", share(before), share(after))
        }
        (_, Some(after)) => format!("ready {}", share(after)),
        (Some(_), None) => String::new(),
        (None, None) => "its own controller is not part of the plan".into(),
    };
    let pods = Some(pods.collect_vec().join(", ")).filter(|pods| !pods.is_empty());
    [pods.unwrap_or("no pod changes".into()), readiness].iter().filter(|part| !part.is_empty()).join("; ")
}

/// How many new pods run although they have no node.
fn assumed_scheduled(workload: &Workload) -> usize {
    let troubled: HashSet<_> = workload.problems.iter().flat_map(|problem| &problem.pods).collect();
    workload.created.iter().filter(|it| it.node.is_none() && !troubled.contains(&it.pod)).count()
}

fn describe(Problem { kind, message, pods }: &Problem) -> String {
    let count = pods.len();
    match kind {
        ProblemKind::Refused => format!("refused: {message}"),
        ProblemKind::Unschedulable => format!("{count} unschedulable: {message}"),
        ProblemKind::Unstartable if count == 0 => format!("no new pod could start: {message}"),
        ProblemKind::Unstartable => format!("{count} cannot start: {message}"),
        ProblemKind::Blocked => format!("{} cannot be evicted: {message}", short_list(pods.clone())),
        ProblemKind::Lost => format!("lost: {message}"),
        ProblemKind::Terminating => format!("{count} left terminating: {message}"),
        ProblemKind::Stalled => format!("stalled: {message}"),
        ProblemKind::Failed => format!("fails: {message}"),
    }
}

fn short_list(names: Vec<impl std::fmt::Display>) -> String {
    let shown = names.iter().take(MAX_NAMES).join(", ");
    match names.len().saturating_sub(MAX_NAMES) {
        0 => shown,
        rest => format!("{shown} and {rest} more"),
    }
}

fn plural(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}
