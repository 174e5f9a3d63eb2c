import pytest

from audit.data.manifest import list_manifest
from audit.errors import InputError


@pytest.fixture
def read(tmp_path):
    for name in "abcd":
        (tmp_path / f"{name}.png").touch()

    def entries(text):
        (tmp_path / "list.csv").write_text(text, encoding="utf-8")
        return [(each.source, each.label, each.group, *each.captions) for each in list_manifest(tmp_path / "list.csv")]

    return entries


@pytest.mark.parametrize(
    "header",
    [
        "file_name,labels,group_id,captions",
        "img,category,video,caption_text",
        "image_file,class_name,Video ID,Caption",
        "Images,Classes,clipName,caption",
        "img_path;categories;sequence;captions",
        "photo\tcategory_name\tscene\tcaption",
        "file,label,recording,caption",
        "file,label,Flight No.,caption",
    ],
)
def test_synonyms_and_plurals_are_read(read, header):
    delimiter = next(mark for mark in ",;\t" if mark in header)
    assert read(f"{header}\n" + delimiter.join(["a.png", "cat", "v1", "A cat"])) == [("a.png", "cat", "v1", "A cat")]


def test_the_documented_column_wins(read):
    text = "img,file,category,class,video,gruop,group,label_area\nb.png,a.png,pet,cat,v1,v2,v3,9"
    assert read(text) == [("a.png", "cat", "v3")]


@pytest.mark.parametrize(
    "name", ["frame", "view", "level", "ground", "light", "glass", "crop_xyxy", "flight_altitude", "image_id", "", "id"]
)
def test_an_unrelated_column_is_ignored(read, name):
    assert read(f"file,{name}\na.png,x") == [("a.png", None, None)]


def test_a_filled_role_leaves_its_word_to_other_columns(read):
    assert read("file,category_id,category,video,video2\na.png,3,cat,v1,x") == [("a.png", "cat", "v1")]


@pytest.mark.parametrize(
    ("header", "cause"),
    [
        ("file,video,scene", "`group`: 'video', 'scene'"),
        ("file,labels,category", "`label`: 'labels', 'category'"),
        ("img,photo,x", "`file`: 'img', 'photo'"),
        ("flie,label,x", "no header.*'flie'"),
        ("file,gruop,x", "'gruop'.*call it `group`"),
        ("file,gruop_id,video", "'gruop_id'.*`group`"),
        ("file,vidoe,x", "'vidoe'.*`group`"),
        ("file,subgroup,x", "'subgroup'.*`group`"),
        ("file,sourceVideo,x", "'sourceVideo'.*`group`"),
        ("file,lable,x", "'lable'.*`label`"),
        ("file,lables,x", "'lables'.*`label`"),
        ("file,clas,x", "'clas'.*`label`"),
        ("file,catagory,x", "'catagory'.*`label`"),
        ("file,category_id,x", "'category_id'.*`label`"),
        ("file,true label,x", "'true label'.*`label`"),
        ("file,captoin,x", "'captoin'.*`caption`"),
    ],
)
def test_a_doubtful_column_is_refused_by_name(read, header, cause):
    with pytest.raises(InputError, match=cause):
        read(f"{header}\na.png,1,2")


@pytest.mark.parametrize(
    ("text", "line"),
    [
        ('file,label\na.png,cat\nb.png,"cat\nc.png,dog\n', 3),
        ('file,label\na.png,cat\nb.png,"cat', 3),
        ('file,caption\na.png,"One\ntwo"\nb.png,"Open\nc.png,x', 4),
        ('file,caption\na.png,"x\nb.png,y\nc.png,z"\nd.png,w', 2),
        ('file,caption\na.png,"x\na.png,"y"', 2),
        ('file,caption\na.png,"x\nlost.png,y"', 2),
        ('note;file\n"x;a.png\ny";b.png', 2),
        ('file\n"a.png\nb.png"\nc.png', 2),
        ('file,"note\na.png,x"\nb.png,y', 1),
        ('"file,label\na.png,cat', 1),
        ('file,group\na.png,v1\nb.png,v1"', 3),
        pytest.param('file,label\na.png,"cat\n' + "b.png,dog\n" * 20_000, 2, id="long"),
    ],
)
def test_a_stray_quote_is_refused_with_its_line(read, text, line):
    with pytest.raises(InputError, match=f"line {line} .* quote"):
        read(text)


@pytest.mark.parametrize(
    ("text", "caption"),
    [
        ('file,caption\na.png,"One, ""two""\n\nlike b.png, three"', 'One, "two"\n\nlike b.png, three'),
        ('caption,file\n"One\ntwo",a.png', "One\ntwo"),
        ('file,caption\n"a.png" ,A 5" nail', 'A 5" nail'),
        ('file;caption\na.png;Wide,"open', 'Wide,"open'),
        pytest.param('file;caption\na.png;Wide,"open\n' + ";\n" * 70_000, 'Wide,"open', id="long"),
    ],
)
def test_quotes_that_lose_nothing_are_read(read, text, caption):
    assert read(text) == [("a.png", None, None, caption)]


@pytest.mark.parametrize("top", ["Images\nof May\nfile,label", "list.csv\nimg,label", "Image\n\nfile,label"])
def test_titles_and_cells_are_not_taken_for_the_header(read, top):
    assert read(f"{top}\na.png,path\nb.png,image") == [("a.png", "path", None), ("b.png", "image", None)]


def test_case_and_spacing_do_not_split_a_group_or_label(read):
    rows = read("file,label,group\na.png,Cat,Run 1\nb.png,cat,run\u00a0 1\nc.png,dog,RUN1\nd.png,dog,Run 11")
    assert [row[1:] for row in rows] == [("Cat", "Run 1"), ("Cat", "Run 1"), ("dog", "Run 1"), ("dog", "Run 11")]


def test_blanks_beside_a_real_group_are_single_images(read):
    assert [row[2] for row in read("file,group\na.png,v1\nb.png,v1\nc.png,\nd.png,")] == ["v1", "v1", None, None]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("file,group\na.png,v1\nb.png,\nc.png,v2\nd.png,", "below 'v1', as merged"),
        ("file,label\na.png,cat\nb.png,\nc.png,dog\nd.png,", "below 'cat', as merged"),
        ("a.png,cat\nfile,label\nb.png,dog", "Row 1 .* above the header"),
        ("file,label\nlost.png,cat\nfile,label\nb.png,dog", "Row 2 .* 'lost.png'"),
        ("file,group\na.png,v1\n./a.png,v2", "another label or group"),
        pytest.param("file\n" + "x" * 300, "no file that exists", id="long name"),
        ("", "no header"),
    ],
)
def test_a_manifest_that_would_lose_something_is_refused(read, text, cause):
    with pytest.raises(InputError, match=cause):
        read(text)
