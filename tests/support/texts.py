HOSTILE = "<script>alert(1)<\\script>\"'><img src=x onerror=alert(2)>{{7*7}}&amp; #panic() $x$ *b* ]]>"
SCRIPTS = "Жираф καμηλοπάρδαλη زرافة 长颈鹿"
