//! The kinds of fault that a run can inject.

tallied! {
    Fault {
        CrashAfterWrite: "crash after a write",
        CrashInFlight: "crash with a write in flight",
        ServerCrash: "crash of an API server",
        LostRequest: "lost request",
        LostReply: "lost reply",
        SlowRequest: "slow request",
        LateRequest: "request that arrives after its caller gave up",
        LaggingWatch: "lagging watch",
        BrokenWatch: "broken watch",
        FrozenLeader: "frozen leader",
        ClockSkew: "skewed clock",
        LostNode: "lost node",
        FailingContainer: "failing container",
        ClockJump: "jump of an API server's clock",
        StorePutBack: "store put back to an earlier state",
    }
}
