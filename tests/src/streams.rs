//! What kubectl's streaming commands must do on every runtime that runs programs.

use std::{
    fs::{self, File},
    io::{BufRead, BufReader, Read, Write},
    net::TcpStream,
    path::Path,
    process::{Child, Command, Output, Stdio},
    sync::mpsc,
    thread,
};

use rustix::{
    pty::{OpenptFlags, ioctl_tiocgptpeer, openpt, unlockpt},
    termios::{Winsize, tcsetwinsize},
};

use crate::{Run, TIMEOUT, block_until};

/// The checks need these pods to be ready.
pub const PODS: [&str; 3] = ["web", "counter", "shell"];

/// `listen` is the address that `web` binds, and may refer to `$POD_IP`.
pub fn manifest(image: &str, listen: &str) -> String {
    let web = format!(
        "command: [sh, -c, 'mkdir site; echo hello >site/small; busybox seq 500000 >site/large; exec busybox httpd -f -h site -p {listen}:8080']
      env: [{{name: POD_IP, valueFrom: {{fieldRef: {{fieldPath: status.podIP}}}}}}, {{name: COLOUR, value: teal}}]
      readinessProbe: {{tcpSocket: {{port: 8080}}, periodSeconds: 1}}"
    );
    let counter = "command: [sh, -c, 'wc -c; echo done >&2']\n      stdin: true\n      stdinOnce: true";
    let shell = "command: [sh]\n      stdin: true\n      tty: true";
    let pod = |(name, container)| {
        format!(
            "---
apiVersion: v1
kind: Pod
metadata: {{name: {name}}}
spec:
  restartPolicy: Never
  terminationGracePeriodSeconds: 1
  containers:
    - name: main
      image: {image}
      {container}
"
        )
    };
    PODS.into_iter().zip([&*web, counter, shell]).map(pod).collect()
}

pub struct Checks<'a> {
    /// Splits its arguments at spaces.
    pub kubectl: &'a dyn Fn(&str) -> Command,
    /// A folder that kubectl sees.
    pub scratch: &'a Path,
}

impl Checks<'_> {
    pub fn exec(&self) {
        let ended = run_with_input(&mut self.sh("", "echo $COLOUR; echo trouble >&2; exit 7"), b"");
        assert_eq!((ended.status.code(), &*ended.stdout), (Some(7), &b"teal\n"[..]));
        assert!(ended.stderr.starts_with(b"trouble\n"));
        (self.kubectl)("exec web -- no-such-program").fails_with("no-such-program");
        (self.kubectl)("exec web -c other -- true").fails_with("other");

        let input = binary_data();
        assert!(run_with_input(&mut self.sh("-i", "cat"), &input).stdout == input);
        assert_eq!(run_with_input(&mut self.sh("-i", "echo deaf"), &input).stdout, b"deaf\n");
        // As the clients that are older than WebSockets do it.
        let ended = run_with_input(
            self.sh("-i", "cat; exit 3").env("KUBECTL_REMOTE_COMMAND_WEBSOCKETS", "false"),
            &input,
        );
        assert!(ended.status.code() == Some(3) && ended.stdout == input);
    }

    pub fn terminal(&self) {
        let mut terminal = Terminal::run(&self.sh("-it", "stty size; exec sh"));
        terminal.expect("30 100");
        terminal.check_resizing();
        terminal.press("sh -c 'echo a$((1))b; exec sleep 1000'\n");
        terminal.expect("a1b");
        terminal.press("\x03");
        terminal.expect("^C");
        terminal.press("exit 5\n");
        assert_eq!(terminal.client.0.wait().unwrap().code(), Some(5));
    }

    /// Even if the client is stuck on input that the command does not read.
    pub fn a_dropped_client_ends_its_command(&self) {
        for input in ["/dev/null", "/dev/zero"] {
            let mut command = self.sh("-i", "sleep 1000 & echo $!; wait");
            let mut client = Client::spawn(command.stdin(File::open(input).unwrap()));
            let pid = client.first_line();
            let is_alive =
                || self.sh("", &format!("grep -v ') Z' /proc/{pid}/stat")).output().unwrap().status.success();
            assert!(is_alive());
            drop(client);
            block_until("the command's child is dead", || !is_alive());
        }
    }

    pub fn attach(&self) {
        let input = binary_data();
        let ended = run_with_input(&mut (self.kubectl)("attach -q -i counter"), &input);
        assert_eq!(String::from_utf8(ended.stdout).unwrap().trim(), input.len().to_string());
        assert_eq!((ended.status.code(), &*ended.stderr), (Some(0), &b"done\n"[..]));

        // The shell outlives its first client.
        for (keys, answer) in [("kept=$((6*7)); echo is$kept\n", "is42"), ("echo still$kept\n", "still42")] {
            let mut terminal = Terminal::run(&(self.kubectl)("attach -it shell"));
            terminal.press(keys);
            terminal.expect(answer);
            terminal.check_resizing();
        }
    }

    pub fn cp(&self) {
        let (original, copy) = (self.scratch.join("original"), self.scratch.join("copy"));
        fs::write(&original, binary_data()).unwrap();
        (self.kubectl)("cp").arg(&original).arg("web:uploaded").succeeds();
        (self.kubectl)("cp web:uploaded").arg(&copy).succeeds();
        assert!(fs::read(copy).unwrap() == binary_data());
    }

    /// The calling thread must be on kubectl's network.
    pub fn port_forward(&self) {
        let forward = |port: u16, in_websocket: bool| {
            let mut command = (self.kubectl)(&format!("port-forward web --address 127.0.0.1 :{port}"));
            command.env("KUBECTL_PORT_FORWARD_WEBSOCKETS", in_websocket.to_string());
            let mut client = Client::spawn(command.stderr(Stdio::piped()));
            let address = client.first_line().split(' ').nth(2).unwrap().to_owned();
            (client, address)
        };
        let get = |address: &str, file: &str| {
            let (mut socket, mut reply) = (TcpStream::connect(address).unwrap(), String::new());
            socket.set_read_timeout(Some(TIMEOUT)).unwrap();
            socket.write_all(format!("GET /{file} HTTP/1.0\r\n\r\n").as_bytes()).unwrap();
            socket.read_to_string(&mut reply).map(|_| reply)
        };
        let large: String = (1..=500_000).map(|number| format!("{number}\n")).collect();
        for in_websocket in [true, false] {
            let (_client, address) = forward(8080, in_websocket);
            let _idle = TcpStream::connect(&address).unwrap();
            thread::scope(|scope| {
                for (file, text) in [("small", "hello\n"), ("large", &*large), ("large", &*large)] {
                    let address = &address;
                    scope.spawn(move || assert!(get(address, file).unwrap().ends_with(text)));
                }
            });
        }

        let (mut client, address) = forward(9, true);
        assert_eq!(get(&address, "").unwrap_or_default(), "");
        let stderr = std::io::read_to_string(client.0.stderr.take().unwrap()).unwrap();
        assert!(stderr.contains("onnection refused"), "{stderr}");
    }

    pub fn proxy(&self) {
        let get = |port: u16, file: &str| {
            (self.kubectl)(&format!("get --raw /api/v1/namespaces/default/pods/web:{port}/proxy/{file}"))
        };
        assert_eq!(get(8080, "small").succeeds(), "hello\n");
        assert!(get(8080, "large").succeeds().lines().eq((1..=500_000).map(|number| number.to_string())));
        let refusal = String::from_utf8(get(9, "").output().unwrap().stderr).unwrap();
        assert!(refusal.contains("onnection refused"), "{refusal}");
    }

    fn sh(&self, flags: &str, script: &str) -> Command {
        let mut command = (self.kubectl)(&format!("exec {flags} web -- sh -c"));
        command.arg(script);
        command
    }
}

/// Bytes that are not text, and more of them than all the buffers on the way hold.
fn binary_data() -> Vec<u8> {
    (0..2_000_000_u32).flat_map(|index| index.wrapping_mul(0x9e37_79b9).to_le_bytes()).collect()
}

/// Runs a command on this input.
fn run_with_input(command: &mut Command, input: &[u8]) -> Output {
    let mut child =
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    let mut stdin = child.stdin.take().unwrap();
    thread::scope(|scope| {
        scope.spawn(move || stdin.write_all(input));
        child.wait_with_output().unwrap()
    })
}

/// Is killed when it is dropped.
pub struct Client(Child);

impl Client {
    pub fn spawn(command: &mut Command) -> Self {
        Self(command.stdout(Stdio::piped()).spawn().unwrap())
    }

    pub fn press(&mut self, keys: &str) {
        self.0.stdin.as_mut().unwrap().write_all(keys.as_bytes()).unwrap();
    }

    pub fn lines(&mut self) -> impl Iterator<Item = String> {
        BufReader::new(self.0.stdout.as_mut().unwrap()).lines().map(Result::unwrap)
    }

    pub fn has_failed(&mut self) -> bool {
        self.0.try_wait().unwrap().is_some_and(|status| !status.success())
    }

    fn first_line(&mut self) -> String {
        self.lines().next().expect("the client prints a line")
    }
}

impl Drop for Client {
    fn drop(&mut self) {
        drop(self.0.kill().and_then(|()| self.0.wait()));
    }
}

/// A client on a terminal, at first of 30 rows and 100 columns.
struct Terminal {
    client: Client,
    keyboard: File,
    output: mpsc::Receiver<Vec<u8>>,
    screen: String,
}

impl Terminal {
    fn run(command: &Command) -> Self {
        let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
        let keyboard = File::from(openpt(flags).unwrap());
        unlockpt(&keyboard).unwrap();
        resize(&keyboard, 30, 100);
        let end = || ioctl_tiocgptpeer(&keyboard, flags).unwrap();
        let mut session = Command::new("setsid");
        session.arg("--ctty").arg(command.get_program()).args(command.get_args());
        session.envs(command.get_envs().filter_map(|(name, value)| Some((name, value?))));
        let client = Client(session.stdin(end()).stdout(end()).stderr(end()).spawn().unwrap());

        let ((sender, output), mut reader) = (mpsc::channel(), keyboard.try_clone().unwrap());
        thread::spawn(move || {
            let mut buffer = [0; 4096];
            while let Ok(count @ 1..) = reader.read(&mut buffer)
                && sender.send(buffer[..count].to_vec()).is_ok()
            {}
        });
        Self { client, keyboard, output, screen: String::new() }
    }

    fn press(&mut self, keys: &str) {
        self.keyboard.write_all(keys.as_bytes()).unwrap();
    }

    fn expect(&mut self, text: &str) {
        while !self.screen.contains(text) {
            let more = self.output.recv_timeout(TIMEOUT);
            let more = more.unwrap_or_else(|_| panic!("expected {text:?} in {:?}", self.screen));
            self.screen += &String::from_utf8_lossy(&more);
        }
    }

    /// There must be a shell at the other end.
    fn check_resizing(&mut self) {
        resize(&self.keyboard, 41, 123);
        self.press("until [ \"$(stty size)\" = '41 123' ]; do sleep 0.1; done; echo re$((1))sized\n");
        self.expect("re1sized");
    }
}

fn resize(terminal: &File, rows: u16, columns: u16) {
    tcsetwinsize(terminal, Winsize { ws_row: rows, ws_col: columns, ws_xpixel: 0, ws_ypixel: 0 }).unwrap();
}
