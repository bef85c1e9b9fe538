"""`headrace bench --url`, against mock servers."""

from headrace.bench.targets import ServerTarget
from headrace.bench.workloads import BenchPrompt
from tests.router.mocks import MockWorker


def test_a_url_may_redirect_and_have_a_login_that_goes_no_further():
    authorizations = []

    def redirect(exchange):
        authorizations.append(exchange.headers["authorization"])
        exchange.begin(307, {"location": server.url + exchange.path, "content-length": 0})

    def stream(exchange):
        authorizations.append(exchange.headers["authorization"])
        exchange.begin(200, {"content-length": len(event := b'data: {"choices": [{"text": "a"}]}\n\n')})
        exchange.wfile.write(event)

    with MockWorker(stream) as server, MockWorker(redirect, data=[{"id": "model"}]) as proxy:
        target = ServerTarget(proxy.url.replace("//", "//Aladdin:open%20sesame@"), None, None)
        [[(_, tokens)]] = target.run([BenchPrompt([1], 1)], 0.0)
    assert authorizations == ["Basic QWxhZGRpbjpvcGVuIHNlc2FtZQ==", None]  # the example of RFC 7617
    assert (tokens, target.name) == (1, proxy.url)
