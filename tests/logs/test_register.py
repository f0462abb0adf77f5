import csv
import shlex

import pytest
from support import build_workbook, run_cli

from sensorpca.config.loading import load_config
from sensorpca.config.wiring import warn_of_unknown_ids
from sensorpca.logs.register import read_register
from sensorpca.monitor.channel_metadata import get_channel_metadata
from sensorpca.util.errors import UserError
from sensorpca.util.register import Detector

EXPECTED_DETECTORS = (
    Detector("007", "Grüner Weg, Süd", "Ring", (51.96, -7.625), "A 1"),
    Detector("B2"),
)


def read_register_content(tmp_path, content):
    (path := tmp_path / "detectors.csv").write_bytes(content)
    return read_register(str(path))


@pytest.mark.parametrize(
    "content",
    [
        'detector,name,group,latitude,longitude,was\n007,"Grüner Weg, Süd",Ring,51.96,-7.625,A 1\n'
        "B2\n".encode(),
        "Our loops, 2027\r\n\r\nWas;Detector ID;Name;Owner;Group;Lat;Lon\r\n"
        "A 1; 007 ;Grüner Weg, Süd;us;Ring;51,960;-7,625\r\n;;;;;;\r\n-;B2;;;;0;0".encode("cp1252"),
        "id\tname\tgroup\tlat\tlng\twas\n007\tGrüner Weg, Süd\tRing\t51.96°\t−7.625°\tA 1\n"
        "B2\tNA\t\t\t\tB2\n".encode("utf-16"),
        build_workbook(
            [["Notes"]],
            [
                ["detector", "name", "group", "latitude", "longitude", "was"],
                ["007", "Grüner Weg,\nSüd", "Ring", 51.96, -7.625, "A 1"],
                ["B2"],
            ],
        ),
    ],
    ids=["plain", "german", "tabs", "workbook"],
)
def test_register_is_independent_of_file_format(tmp_path, content):
    assert read_register_content(tmp_path, content).detectors == EXPECTED_DETECTORS


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("detector,name\nA,x\n\nA,y", "line 4: the id 'A' is also on line 2"),
        ("detector,was\nA,X\nB,X", "line 3: the id 'X' is also on line 2"),
        ("detector,was\nA,\nB,A", "line 3: the id 'A' is also on line 2"),
        ("detector,name\n,x", "line 2: this row has no detector"),
        ("detector,name\nA,Mill Lane, north", "line 2: this row has more cells"),
        ("detector,name\nA," + 201 * "x", "line 2: .* over 200 characters"),
        ("detector,lat,lon\nA,-118.2,34.0", "line 2: the latitude '-118.2' .* swapped"),
        ("detector;lat;lon\nA;34,1;118.218.373", "line 2: the longitude '118.218.373'"),
        ("detector,lat,lon\nA,inf,7", "line 2: the latitude 'inf'"),
        ("detector,lat,lon\nA,51.9,", "line 2: there is only a latitude"),
        ("loop,street\nA,x", "needs a header with `detector`"),
        ("", "needs a header with `detector`"),
    ],
)
def test_register_errors_include_the_line_number(tmp_path, text, message):
    with pytest.raises(UserError, match=f"detectors.csv.*{message}"):
        read_register_content(tmp_path, text.encode())


CITY_REGISTER = "Zaehlstelle;Strasse;Breite;Laenge\nA;Ring Nord;51,9612;7,6251\nB;Ring Süd;;\n"
CITY_DETECTORS = Detector("A", "Ring Nord", place=(51.9612, 7.6251)), Detector("B", "Ring Süd")


@pytest.mark.parametrize(
    "text",
    [
        CITY_REGISTER,
        "Stand 2027\n\nArt;Länge;Breite;No;name\n1;7,6251;51,9612;A;Ring Nord\n1;;;B;Ring Süd\n",
        "Site: code,Owner's street,X,Y\nA,Ring Nord,7.6251,51.9612\nB,Ring Süd,,\n",
    ],
)
def test_unknown_headings_error_suggests_a_working_mapping(tmp_path, text):
    (path := tmp_path / "sites.csv").write_text(text, "utf-8")
    with pytest.raises(UserError, match=r"--set 'detectors\.register_columns=") as error:
        load_config(None, [f"detectors.register={path}"])
    (suggestion,) = shlex.split(str(error.value).partition("--set ")[2])
    config = load_config(None, [f"detectors.register={path}", suggestion])
    assert config.detectors.register.detectors == CITY_DETECTORS


@pytest.mark.slow
def test_the_config_that_inspect_writes_keeps_the_mapping(tmp_path):
    (register_path := tmp_path / "sites.csv").write_text(CITY_REGISTER, "utf-8")
    (log_path := tmp_path / "log.csv").write_text("time,A\n2027-01-14 00:00,1\n2027-01-14 01:00,3")
    mapping = "{detector: Zaehlstelle, name: Strasse, latitude: Breite, longitude: Laenge}"
    setting = f"--set=detectors={{register: {register_path}, register_columns: {mapping}}}"
    run_cli("inspect", log_path, setting, "--write-config", config_path := tmp_path / "config.yaml")
    assert load_config(config_path).detectors.register.detectors == CITY_DETECTORS


def test_a_mapped_heading_overrides_a_default_one(tmp_path):
    (path := tmp_path / "sites.csv").write_text("id,name,street\n1,A,Mill Lane\n")
    register = read_register(str(path), {"detector": "NAME", "name": "street"})
    assert register.detectors == (Detector("A", "Mill Lane"),)


@pytest.mark.parametrize(
    ("mapping", "message"),
    [
        ("{detector: Stelle}", "names 'Stelle', but the headings are 'Zaehlstelle', 'Strasse'"),
        ("{street: Strasse}", "must map any of detector, name"),
        ("{name: [Strasse]}", "must map any of detector, name"),
        ("Strasse", "must map any of detector, name"),
    ],
)
def test_invalid_mapping_is_rejected(tmp_path, mapping, message):
    (path := tmp_path / "sites.csv").write_text(CITY_REGISTER, "utf-8")
    with pytest.raises(UserError, match=message):
        load_config(None, [f"detectors.register={path}", f"detectors.register_columns={mapping}"])


def test_areas_inherit_reset_and_alias_the_mapping(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "city.csv").write_text(CITY_REGISTER, "utf-8")
    (tmp_path / "own.csv").write_text("detector,name\nC,Quay\n")
    (path := tmp_path / "config.yaml").write_text("""
detectors: {register: city.csv, register_columns: {detector: Zaehlstelle, name: Strasse}}
areas:
  north:
  south: &south {detectors: {register: own.csv, register_columns: null}}
  west: *south
""")
    registers = [area.detectors.register for area in load_config(path).areas.values()]
    names = [[row.name for row in register.detectors] for register in registers]
    assert names == [["Ring Nord", "Ring Süd"], ["Quay"], ["Quay"]]


def test_missing_file_error_includes_the_path():
    with pytest.raises(UserError, match=r"there is no file /.*/none\.csv"):
        load_config(None, ["detectors.register=none.csv"])


def test_unknown_id_warning_suggests_the_nearest_match(tmp_path, caplog):
    path = read_register_content(
        tmp_path, b"detector,was\n970_1,\nNEW,0LD_1\nSOON,NOW\nX1,\n"
    ).source
    config = load_config(None, [f"detectors.register={path}", "detectors.exclude=^X"])
    warn_of_unknown_ids(config, ["0970_1.count", "NEW.count", "OLD_1.count", "NOW.count"])
    assert caplog.messages == [
        f"{path}: no reading has had the id '970_1'. The nearest to '970_1' is '0970_1'",
        f"{path}: no reading has had the former id '0LD_1'. The nearest to '0LD_1' is 'OLD_1'",
    ]


def test_register_supplies_display_names_and_overrides_groups(tmp_path):
    path = read_register_content(
        tmp_path, b"detector,name,group\nA1,Mill Lane,Mill\nA2,Quay,\n"
    ).source
    config = load_config(None, [f"detectors.register={path}", "detectors.group=^.", "areas.a="])
    channels = "A1.count", "A2.count", "B1.count"
    metadata = get_channel_metadata(channels, config.areas["a"].detectors.full_register)
    assert metadata.get_detector_labels(channels) == ["Mill Lane (A1)", "Quay (A2)", "B1"]
    assert metadata.get_groups(channels) == ("Mill", "A", "B")


def test_real_station_register_is_read(shared_data):
    register = read_register(str(path := shared_data / "pemsd7/stations.csv"))
    rows = list(csv.DictReader(path.read_text().splitlines()))
    assert len(register.detectors) == len(rows) == 228
    for row in rows:
        assert register.get_group(row["detector"]) == row["group"]
        assert register.get_location(row["detector"]) == (
            float(row["latitude"]),
            float(row["longitude"]),
        )


@pytest.mark.slow
def test_simulated_register_matches_the_road_network(tmp_path):
    path = tmp_path / "city.csv"
    log_path = tmp_path / "log.csv"
    setting = f"--set=detectors.register={path}"
    run_cli(
        "simulate",
        "--detectors",
        300,
        "--days",
        0.01,
        "--out",
        log_path,
        setting,
        "--register",
        path,
    )
    rows = read_register(str(path)).detectors
    assert {row.id for row in rows} == {row["detector"] for row in csv.DictReader(log_path.open())}
    assert len({row.name for row in rows}) == len({row.place for row in rows}) == 300
    junctions = {(row.id[:4], row.group) for row in rows}
    assert len(junctions) == len(dict(junctions)) == len({group for _, group in junctions})
    locations = {row.id: row.place for row in rows}
    assert (
        locations["J001_N1"][0] > locations["J001_S1"][0] > locations["J002_N1"][0]
    )  # southbound traffic's order
    assert locations["J001_W1"][1] < locations["J001_E1"][1] < locations["J005_W1"][1]
