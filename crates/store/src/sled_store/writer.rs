//! The writer thread. It takes every request that is waiting, judges them in order, makes their
//! changes durable with one flush, and only then answers any of them.

use std::sync::Arc;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::{Duration, Instant};
use std::{io, iter, thread};

use futures::channel::oneshot;

use super::disk::Disk;
use super::group_commit::GroupCommit;
use super::space::{Demand, Space};
use crate::feed::Subscribers;
use crate::table::Table;
use crate::{Commit, CommitError, Feed, Revision, Snapshot, StoreError, Transaction};

/// Refusals take no room in a batch, so a flood of them must not hold up its flush.
const MAX_GROUP_SIZE: usize = 1024;
/// How often a compaction is looked at while no request comes, since the next may be due as it ends or fails.
const POLL_INTERVAL: Duration = Duration::from_millis(100);

type CommitReply = oneshot::Sender<Result<Revision, CommitError>>;
type SubscribeReply = oneshot::Sender<Result<(Snapshot, Feed), StoreError>>;

pub enum Request {
    Commit(Transaction, CommitReply),
    Subscribe(SubscribeReply),
    SkipTo(Revision),
}

/// A request that has been judged and waits for the flush.
enum Answer {
    Changed(Commit, CommitReply),
    Unchanged(Result<Revision, CommitError>, CommitReply),
    Subscribed(Snapshot, SubscribeReply),
}

pub struct Writer {
    disk: Disk,
    /// Ahead of the disk while a group is under way.
    table: Table,
    subscribers: Subscribers,
}

impl Writer {
    pub fn new(disk: Disk, table: Table) -> Self {
        Self { disk, table, subscribers: Subscribers::default() }
    }

    /// Serves until the queue closes or the disk fails.
    pub fn run(mut self, queue: &mpsc::Receiver<Request>) {
        let mut group_commit = GroupCommit::new(Instant::now());
        loop {
            let next = match self.disk.maintain(&self.table) {
                Ok(true) => queue.recv_timeout(POLL_INTERVAL),
                Ok(false) => queue.recv().map_err(Into::into),
                Err(error) => return self.fail(Vec::new(), StoreError::Failed(Arc::new(error))),
            };
            let first = match next {
                Ok(first) => first,
                Err(RecvTimeoutError::Timeout) => continue,
                Err(RecvTimeoutError::Disconnected) => return,
            };
            group_commit.delay(Instant::now()).into_iter().for_each(thread::sleep);
            let mut answers = Vec::new();
            let waiting = iter::once(first).chain(queue.try_iter()).take(MAX_GROUP_SIZE);
            if let Err(error) = self.write_group(waiting, &mut answers) {
                return self.fail(answers, StoreError::Failed(Arc::new(error)));
            }
            group_commit.flushed(answers.len(), Instant::now());
            answers.into_iter().for_each(|answer| self.deliver(answer));
        }
    }

    fn write_group(
        &mut self,
        mut waiting: impl Iterator<Item = Request>,
        answers: &mut Vec<Answer>,
    ) -> io::Result<()> {
        let mut space = self.disk.space(&self.table)?;
        while !space.is_flush_due()
            && let Some(request) = waiting.next()
        {
            answers.push(match request {
                Request::SkipTo(next) => {
                    self.table.skip_to(next);
                    continue;
                }
                Request::Subscribe(reply) => Answer::Subscribed(self.table.snapshot(), reply),
                Request::Commit(transaction, reply) => match self.stage(transaction, &mut space) {
                    Ok(Some(commit)) => Answer::Changed(commit, reply),
                    Ok(None) => Answer::Unchanged(Ok(self.table.revision()), reply),
                    Err(refusal) => Answer::Unchanged(Err(refusal), reply),
                },
            });
        }
        self.disk.flush(answers.iter().filter_map(|answer| match answer {
            Answer::Changed(commit, _) => Some(commit),
            Answer::Unchanged(..) | Answer::Subscribed(..) => None,
        }))
    }

    fn stage(&mut self, transaction: Transaction, space: &mut Space) -> Result<Option<Commit>, CommitError> {
        let priority = transaction.priority;
        let commit = self.table.prepare(transaction)?;
        if let Some(commit) = &commit {
            space.take(&Demand::of(commit, &self.table), priority)?;
            self.table.apply(commit);
        }
        Ok(commit)
    }

    /// A reply fails to send when its caller has stopped waiting, which concerns nobody else.
    fn deliver(&mut self, answer: Answer) {
        match answer {
            Answer::Changed(commit, reply) => {
                let revision = commit.revision;
                self.subscribers.publish(Ok(commit));
                drop(reply.send(Ok(revision)));
            }
            Answer::Unchanged(outcome, reply) => drop(reply.send(outcome)),
            Answer::Subscribed(snapshot, reply) => drop(reply.send(Ok((snapshot, self.subscribers.add())))),
        }
    }

    /// The other answers rest on changes that may be lost. Dropping them tells their callers `Closed`.
    fn fail(mut self, answers: Vec<Answer>, error: StoreError) {
        self.subscribers.publish(Err(error.clone()));
        for answer in answers {
            if let Answer::Changed(_, reply) = answer {
                drop(reply.send(Err(CommitError::OutcomeUnknown(error.clone()))));
            }
        }
    }
}
