"""Sets a run's prompt ids and greedy answers beside those of its merged export in llama.cpp, all in float32.

python -m benchmarks.llama_cpp RUN CONVERT_HF_TO_GGUF_PY. It needs `llama-server` on the path.
"""

import subprocess
import sys
import tempfile
import time

import requests

import doran_jax
from benchmarks.measure import run as command
from doran_jax.data.text.prompts import as_record

PORT = 18085
QUESTIONS = [
    *("What is 17 + 26?", "Name three rivers.", "Why is the sky blue?", "Écris « bonjour » en 日本語 🙂"),
    *("def f(x):\n\treturn  x**2  # Explain.", "  Is 1,234.50 more than 999?  "),
]
EARLIER = [("system", "Answer briefly."), ("user", "Hi"), ("assistant", "Hello! How can I help?")]


def ask(path, **body):
    return requests.post(f"http://127.0.0.1:{PORT}/{path}", json=body, timeout=120).json()


def compare(run):
    earlier = [{"role": role, "content": content} for role, content in EARLIER]
    chats = [[*opening, {"role": "user", "content": text}] for opening in ([], earlier) for text in QUESTIONS]
    ids = run.task.encoder.prompt_ids([as_record(chat, None, "") for chat in chats])
    same_ids = same_answers = 0
    for chat, prompt, answer in zip(chats, ids, run.generate(chats, max_new_tokens=32), strict=True):
        text = ask("apply-template", messages=chat)["prompt"]
        same_ids += ask("tokenize", content=text, add_special=True, parse_special=True)["tokens"] == prompt
        theirs = ask("v1/chat/completions", messages=chat, temperature=0, max_tokens=32)["choices"][0]["message"]
        same_answers += theirs["content"] == answer
        if theirs["content"] != answer:
            print(f"{chat[-1]['content']!r}\n  here: {answer!r}\n  there: {theirs['content']!r}")
    print(f"Of {len(chats)} conversations, {same_ids} have the same prompt ids, and {same_answers} the same answer.")


def main(folder, converter, scratch):
    command("doran_jax", "export", "--run", folder, "--format", "merged", "--dtype", "float32", "--out", f"{scratch}/m")
    convert = [sys.executable, converter, f"{scratch}/m", "--outfile", f"{scratch}/m.gguf", "--outtype", "f32"]
    subprocess.run(convert, check=True, capture_output=True)
    serve = ["llama-server", "-m", f"{scratch}/m.gguf", "--jinja", "--host", "127.0.0.1", "--port", str(PORT)]
    serve += ["--cache-type-k", "f32", "--cache-type-v", "f32", "--flash-attn", "off", "--ctx-size", "1024"]
    with subprocess.Popen(serve, stderr=subprocess.DEVNULL) as server:
        try:
            run = doran_jax.load_run(folder, dtype="float32")
            time.sleep(10)
            compare(run)
        finally:
            server.terminate()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(*sys.argv[1:], scratch)
