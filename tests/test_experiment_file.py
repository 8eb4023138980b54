from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxswarm import AIO, PSO
from jaxswarm.experiments.experiment_file import Experiment, read_experiment
from jaxswarm.policies.aio import GeneticAlgorithm, ParticleSwarm

EXAMPLE = Path(__file__).parents[1] / "examples" / "aio.xml"
TEXT = EXAMPLE.read_text(encoding="utf-8")
SIZES = "<dimension>3</dimension><population>7</population><max_iteration>11</max_iteration>"


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    path = tmp_path_factory.mktemp("xml") / "experiment.xml"

    def read(content, **options):
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_experiment(path, **options)

    return read


def document(*populations):
    return "<data>" + "".join(f"<algorithm>{each}</algorithm>" for each in populations) + "</data>"


def tags(**values):
    return "".join(f"<{tag}>{value}</{tag}>" for tag, value in values.items())


def test_the_example():
    policy = AIO(50, populations=(ParticleSwarm(), GeneticAlgorithm()))
    assert read_experiment(EXAMPLE) == Experiment(policy, 30, 5_000_000)


@settings(derandomize=True, deadline=None, max_examples=25, database=None)
@given(st.lists(st.floats(0, 1), min_size=8, max_size=8), st.integers(1, 3))
def test_each_tag_reaches_its_setting(read, numbers, k):
    elite, a, b, c1, c2, w, crossover, mutation = numbers
    shared = SIZES + tags(tdr_factor=k, elite_factor=elite, reward_rate=a, penalty_rate=b)
    pulls = tags(acceleration_coefficient_1=c1, acceleration_coefficient_2=c2)
    swarm = pulls + tags(maximum_weight=1.25, minimum_weight=w)
    genes = tags(method="GA", crossover_rate=crossover, mutation_rate=mutation)
    methods = GeneticAlgorithm(crossover, mutation), ParticleSwarm(1.25, w, c1, c2)
    expected = Experiment(AIO(7, k, methods, elite, a, b), 3, 11 * k * 2 * 7)
    assert read(document(shared + genes, shared + swarm)) == expected


def test_the_choice_of_optimizer(read):
    plain = SIZES + tags(maximum_weight=0.74, minimum_weight=0.74)
    pulls = {"cognitive": 1.49445, "social": 1.49445, "max_speed": 0.4}
    pso = PSO(7, "global", inertia=0.74, final_inertia=0.74, **pulls)
    assert read(document(plain)) == Experiment(pso, 3, 77)
    assert read(document(plain, plain), optimizer="PSO").policy == pso
    stated = document(plain, plain).replace("<data>", "<data><optimizer>pso</optimizer>")
    assert read(stated).policy == pso
    assert read(stated, optimizer="aio").max_evals == 77 * 2 * 3
    assert isinstance(read(document(plain + tags(tdr_factor=2))).policy, AIO)
    with pytest.raises(ValueError, match="disagree on <maximum_weight>"):
        read(document(plain, tags(maximum_weight=0.8)), optimizer="pso")
    with pytest.raises(ValueError, match="optimizer must be aio or pso"):
        read(TEXT, optimizer="ga")


@pytest.mark.parametrize(
    "saved",
    [
        TEXT.replace("\n", "\r\n").encode("utf-8-sig"),
        TEXT.replace("UTF-8", "UTF-16").encode("utf-16"),
        TEXT.replace("UTF-8", "windows-1252").replace("genes", "gènes").encode("cp1252"),
        TEXT.replace("<data>", '<!DOCTYPE data><data xmlns="urn:example">'),
        TEXT.replace(">30<", ">\n\t30 <!-- variables -->\n<"),
        TEXT.replace(">10000<", "><![CDATA[1e4]]><").replace(">50<", ">50.0<"),
    ],
    ids=["windows", "utf-16", "cp1252", "namespace", "padded", "spellings"],
)
def test_files_as_people_save_them(read, saved):
    assert read(saved) == read_experiment(EXAMPLE)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("tdr_factor", "tdr_facter", r"<tdr_facter> .*'particles'.* did you mean <tdr_factor>"),
        ("algorithm", "Algorithm", "did you mean <algorithm>"),
        (">50<", ">fifty<", "<population> .* not 'fifty'"),
        (">50<", ">50.5<", "<population> .* whole"),
        (">50<", "><", "<population> .* not ''"),
        (">50<", "><n>50</n><", "<population> .* not <n>"),
        (">10000<", ">10.000<", "<max_iteration> .* without separators"),
        (">10000<", ">1000000000<", "<max_iteration> may be at most 4,000,000"),
        (">0.4<", ">0,4<", "<minimum_weight> .* not '0,4'"),
        (">0.4<", ">0.95<", "<minimum_weight> .* above <maximum_weight>"),
        (">2/3<", ">2/0<", "<elite_factor>"),
        (">2/3<", ">nan<", "<elite_factor>"),
        (">2/3<", ">67<", "<elite_factor> .* from 0 to 1"),
        (">5<", ">31<", "<tdr_factor> is 31, above <dimension> 30"),
        (">ga<", ">de<", "<method> .* pso or ga"),
        (">ga<", ">pso<", "<crossover_rate> .* does not apply"),
        (">aio<", ">pso<", "only inside AIO"),
        (
            '"genes">',
            '"genes">' + tags(dimension=10),
            "<dimension>: .*particles.* 30, .*genes.* 10",
        ),
        ('"genes">', '"genes">' + tags(method="ga"), "<method> .* twice"),
        ('"genes">', '"genes" method="ga">', "attribute 'method'"),
        ("</dimension>", "</dimension>0", "text outside any tag: '0'"),
        ("<dimension>30</dimension>", "", "<dimension> is missing"),
        ("</data>", "", "cannot be read as XML.* line"),
        ("UTF-8", "no-such-encoding", "cannot be read as XML"),
        ("<data>", '<!DOCTYPE data [<!ENTITY n "5">]><data>', "entities"),
        pytest.param("</data>", "</data>" + " " * 10**6, "at most 1 MB", id="large"),
        pytest.param(TEXT, "<data/>", "needs 1 to 16 <algorithm>", id="empty"),
    ],
)
def test_a_fault_is_named(read, old, new, message):
    with pytest.raises(ValueError, match=rf"experiment\.xml: .*{message}"):
        read(TEXT.replace(old, new))
